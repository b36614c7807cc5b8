"""The fixed text around a conversation's messages, found from a chat template or from texts that were rendered."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from rapidfuzz.distance import Prefix

from slmgate.errors import ConfigError
from slmgate.records import Message

Render = Callable[[list[Message]], str]

# Some templates print the day on which they run.
DATE = re.compile(r"\b(?:\d{1,2} [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d{1,2}, \d{4}|\d{4}-\d\d-\d\d)\b")
_TOKEN = r"<[^<>\s]{1,40}>"
_ANSWER_STARTS = re.compile(
    r"(?:<\|im_start\|>assistant\n|<\|start_header_id\|>assistant<\|end_header_id\|>\n\n|<start_of_turn>model\n"
    r"|<\|start_of_role\|>assistant<\|end_of_role\|>|<\|assistant\|>\n?|\[/INST\]"
    r"|(?:###? ?|\n)(?i:response|assistant|answer|output):\n*)"
)
_BEFORE_THE_ANSWER = re.compile(rf"(?:\s|{_TOKEN}|### Input:)*$")
_UP_TO_THE_LAST_BREAK = re.compile(r"(?s).*(?:\n|>|\] |: )")
_SYSTEM, _USER, _ANSWER, _NEXT = (f"zqxj{part}" for part in ("system", "user", "answer", "next"))


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


@dataclass(frozen=True)
class Frame:
    """A prompt is `opening`, the user's text and `closing`.

    With a system message, `around_system` stands in for `opening`. `around_answer` encloses an earlier answer.
    """

    opening: str
    closing: str
    around_system: tuple[str, str] | None
    around_answer: tuple[str, str]

    @classmethod
    def of(cls, render: Render) -> Frame | None:
        """None for a template that does not show the user's text exactly once."""

        def pieces(*turns: tuple[str, str]) -> list[str] | None:
            try:
                found = re.split("|".join(mark for _, mark in turns), render([message(*turn) for turn in turns]))
            except ConfigError:
                return None
            return found if len(found) == len(turns) + 1 else None

        user = ("user", _USER)
        if not (plain := pieces(user)):
            return None
        system, turns = pieces(("system", _SYSTEM), user), pieces(user, ("assistant", _ANSWER), ("user", _NEXT))
        around_answer = (turns[1], turns[2]) if turns else (plain[1], "\n")
        return cls(plain[0], plain[1], (system[0], system[1]) if system else None, around_answer)

    @classmethod
    def guessed(cls, texts: Sequence[str]) -> Frame | None:
        """The frame of texts that each end in a prompt's usual last words, and then an answer."""
        first_line, count = Counter(text.partition("\n")[0] for text in texts).most_common(1)[0]
        alike = [text for text in texts if text.startswith(first_line)] if count > max(len(texts) / 4, 1) else texts
        marks = [(text, found[-1]) for text in alike if (found := [*_ANSWER_STARTS.finditer(text)])]
        if not marks:
            return None
        marker = Counter(mark[0] for _, mark in marks).most_common(1)[0][0]
        prompts = [text[: mark.start()] for text, mark in marks if mark[0] == marker]
        shared_end = _shared_start([prompt[:-200:-1] for prompt in prompts])[::-1]
        lead_in = min(_BEFORE_THE_ANSWER.findall(shared_end), key=lambda found: -len(found))
        start = _UP_TO_THE_LAST_BREAK.match(_shared_start([prompt.removesuffix(lead_in)[:-1] for prompt in prompts]))
        opening, closing = start[0] if start else "", lead_in + marker
        end = re.search(rf"{_TOKEN}\s*$", marks[0][0][-80:])
        return cls(opening, closing, None, (closing, f"{end[0] if end else ''}{opening}"))

    def split(self, text: str) -> tuple[list[Message], str] | None:
        """The messages in a rendered text, and what follows the last of them. None if it has another frame."""
        if not (start := self._start.match(text)):
            return None
        system = start.groupdict().get("system")
        turns, rest = [] if system is None else [message("system", system)], text[start.end() :]
        before_answer, after_answer = self.around_answer
        while before_answer and after_answer.strip() and before_answer in rest:
            asked, _, later = rest.partition(before_answer)
            answer, goes_on, later = later.partition(after_answer)
            if not goes_on or before_answer not in later:
                break
            turns, rest = [*turns, message("user", asked), message("assistant", answer)], later
        for closing in filter(None, (self.closing, before_answer)):
            asked, found, answer = rest.rpartition(closing)
            if found and asked.strip():
                return [*turns, message("user", asked)], answer
        return None

    @cached_property
    def _start(self) -> re.Pattern[str]:
        def any_day(piece: str) -> str:
            return DATE.pattern.join(map(re.escape, DATE.split(piece)))

        if not self.around_system:
            return re.compile(any_day(self.opening))
        before, after = map(any_day, self.around_system)
        with_system, without = f"{before}(?P<system>.*?){after}", any_day(self.opening)
        # Gemma has no turn for a system message, which then cannot be told from the user's first paragraph.
        return re.compile(without if self.around_system[0] == self.opening else f"{without}|{with_system}", re.DOTALL)

    def jinja(self) -> str:
        """A chat template with this frame. A system message goes before the user's first."""
        opening, closing, before, after = map(_quoted, (self.opening, self.closing, *self.around_answer))
        return (
            f"{{{{ {opening} }}}}{{% for message in messages %}}{{% if message['role'] == 'assistant' %}}"
            f"{{{{ {before} + message['content'] + {after} }}}}{{% elif message['role'] == 'system' %}}"
            "{{ message['content'] + '\\n\\n' }}{% else %}{{ message['content'] }}{% endif %}{% endfor %}"
            f"{{{{ {closing} }}}}"
        )

    def go(self) -> str:
        """The same for Ollama, whose templates are Go's."""
        opening, closing, before, after = map(_literal, (self.opening, self.closing, *self.around_answer))
        first, second = map(_literal, self.around_system or (self.opening, "\n\n"))
        return (
            f"{{{{ if .System }}}}{first}{{{{ .System }}}}{second}{{{{ else }}}}{opening}{{{{ end }}}}"
            f'{{{{ range .Messages }}}}{{{{ if eq .Role "assistant" }}}}{before}{{{{ .Content }}}}{after}'
            f'{{{{ else if ne .Role "system" }}}}{{{{ .Content }}}}{{{{ end }}}}{{{{ end }}}}{closing}'
        )


def with_default_system(template: str, system: str) -> str:
    """A chat template that supplies a system message to a conversation that has none."""
    first = f"[{{'role': 'system', 'content': {_quoted(system)}}}]"
    default = f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = {first} + messages %}}{{% endif %}}"
    return default + "{{ '' }}" + template  # Jinja drops a line break that follows a block.


def without_default_system(template: str) -> str:
    """Undoes `with_default_system`."""
    start, end = with_default_system("", _SYSTEM).split(_quoted(_SYSTEM))
    return template.partition(end)[2] if template.startswith(start) and end in template else template


def _shared_start(texts: Sequence[str]) -> str:
    return min(texts)[: Prefix.similarity(min(texts), max(texts))]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _literal(text: str) -> str:
    """Braces would start an action, and three quotes would end the template in a Modelfile."""
    return re.sub(r'[{"]', lambda found: '{{ "{" }}' if found[0] == "{" else '{{ `"` }}', text)
