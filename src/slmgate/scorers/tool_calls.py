"""Tool calls: the right tools, with arguments that are valid and right."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any

import msgspec

from slmgate.records import Example, Score, as_text
from slmgate.scorers.base import Answer, Context, Scorer, ScorerSettings, Unscored
from slmgate.scorers.call_text import Call, MalformedCallError, Tools, read_calls
from slmgate.scorers.comparators import ComparatorSpec
from slmgate.scorers.execution import Execution, Executor, Failed
from slmgate.scorers.json_text import NoJsonError, parse_json
from slmgate.scorers.matching import Matcher, first_choice, pair_off
from slmgate.scorers.text import shown
from slmgate.scorers.validity import Schema

NAME, VALID, VALUES, RESULT = "tool.name", "tool.valid", "tool.values", "tool.result"

Blame = tuple[str, str]


class ToolCallsSettings(ScorerSettings, frozen=True, kw_only=True):
    arguments: dict[str, ComparatorSpec] = {}
    execute: Execution | None = None


class ToolCalls(Scorer):
    version = 3
    Settings = ToolCallsSettings
    settings: ToolCallsSettings

    def __init__(self, settings: ToolCallsSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._matcher = Matcher(settings.arguments, context.place / "arguments")
        self._has_tools = any(example.extra.get("tools") for example in context.examples)
        self._executor = settings.execute and Executor(settings.execute, context)

    def manifest(self) -> dict[str, Any]:
        return {**super().manifest(), "execute": self._executor and self._executor.manifest()}

    def details(self, example: Example) -> Iterable[str]:
        return (NAME, VALID, VALUES, RESULT) if self._executor else (NAME, VALID, VALUES)

    def validate(self, example: Example) -> None:
        tools = _tools(example)
        if not tools and not self._has_tools:
            raise ValueError("it has no list of `tools`")
        for name, parameters in tools.items():
            try:
                _schema(msgspec.json.encode(parameters))
            except ValueError as error:
                raise ValueError(f"the parameters of the tool {name!r} are {error}") from None
        for call in _gold(example):
            if call.name not in tools:
                raise ValueError(f"it expects a call of {call.name!r}, which is not among its `tools`")
            self._matcher.validate(call.arguments)

    def canonical(self, example: Example, answer: Answer) -> Hashable:
        if not answer.text and not answer.tool_calls:
            return None
        tools = _tools(example)
        try:
            calls = read_calls(answer, tools)
        except MalformedCallError:
            return None
        # A function may distinguish what a comparator does not, even the order of keys.
        form = as_text if self._executor else self._matcher.canonical
        return tuple(sorted((name, form(arguments)) for name, arguments in calls)), not _invalid(calls, tools)

    def score(self, example: Example, answer: Answer) -> Score | Unscored:
        tools, gold = _tools(example), _gold(example)
        nothing = dict.fromkeys(self.details(example), 0.0)
        if not answer.text and not answer.tool_calls:
            return Score(0.0, None, "the answer is empty", "no answer", nothing)
        try:
            calls = read_calls(answer, tools)
        except MalformedCallError as error:
            return Score(0.0, None, str(error), "malformed call", nothing)
        if gold and not calls:
            return Score(0.0, [], f"expected a call of {_names(gold)}, got none", "no call", nothing)
        blames = {NAME: _wrong_names(gold, calls, tools), VALID: _invalid(calls, tools)}
        blames[VALUES] = blames[NAME] or self._wrong_values(gold, calls)
        if self._executor:
            blames[RESULT] = blames[VALID]
            if not blames[VALID]:
                result = _wrong_results(self._executor, gold, calls)
                if isinstance(result, Unscored):
                    return result
                blames[RESULT] = result
        details = {metric: float(not blame) for metric, blame in blames.items()}
        # The expected call takes priority: a call that it allows is right even if the schema disagrees.
        deciding = blames[RESULT if self._executor else VALUES]
        failure, reason = (deciding and (blames[NAME] or blames[VALID] or deciding)) or blames[VALID] or (None, None)
        return Score(float(not deciding), [call._asdict() for call in calls], reason, failure, details)

    def _wrong_values(self, gold: list[Call], calls: list[Call]) -> Blame | None:
        def fits(right: Call, call: Call) -> bool:
            return right.name == call.name and self._matcher.matches(right.arguments, call.arguments)

        if pair_off(gold, calls, fits):
            return None
        unmet = [right for right in gold if not any(fits(right, call) for call in calls)]
        spare = [call for call in calls if not any(fits(right, call) for right in gold)]
        nearest = [
            (call.name, list(self._matcher.faults(right.arguments, call.arguments)))
            for right in unmet
            for call in spare
            if call.name == right.name
        ]
        if not nearest:
            return "repeated call", "one call is made twice, in place of another"
        name, faults = min(nearest, key=lambda pair: len(pair[1]))
        return f"{faults[0].kind} argument", f"in {name}, {'; '.join(map(str, faults[:4]))}"


def _wrong_names(gold: list[Call], calls: list[Call], tools: Tools) -> Blame | None:
    wanted, made = (Counter(call.name for call in side) for side in (gold, calls))
    if wanted == made:
        return None
    if made.keys() - tools.keys():
        failure = "unknown tool"
    else:
        failure = "needless call" if made > wanted else "missing call" if made < wanted else "wrong tool"
    return failure, f"expected {_names(gold) or 'no call'}, got {_names(calls)}"


def _invalid(calls: list[Call], tools: Tools) -> Blame | None:
    for name, arguments in calls:
        if name not in tools:
            return "unknown tool", f"there is no tool {shown(name)}"
        parameters = tools[name]
        # JSON Schema allows undeclared keys by default, but no function takes them.
        is_open = parameters.keys() & {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}
        if not is_open and (invented := arguments.keys() - parameters.get("properties", {}).keys()):
            return "extra argument", f"{name} has no parameter {shown(min(invented))}"
        if fault := _schema(msgspec.json.encode(parameters)).fault(arguments):
            return "invalid argument", f"in {name}, {fault}"
    return None


def _wrong_results(executor: Executor, gold: list[Call], calls: list[Call]) -> Blame | Unscored | None:
    if len(calls) != len(gold):
        return "wrong result", f"expected {len(gold)} results, got {len(calls)}"
    wanted = [executor.run(call.name, first_choice(call.arguments)) for call in gold]
    for call, result in zip(gold, wanted, strict=True):
        if isinstance(result, Failed):
            return Unscored(f"the expected call of {call.name} fails: {result.error}")
        if result is None:
            return Unscored(f"the expected call of {call.name} returns None, which any wrong call might too")
    results = [executor.run(*call) for call in calls]
    for call, result in zip(calls, results, strict=True):
        if isinstance(result, Failed):
            return "call failed", f"{call.name} fails: {result.error}"
    if pair_off(wanted, results, executor.same):
        return None
    return "wrong result", f"expected the results {shown(wanted)}, got {shown(results)}"


def _names(calls: list[Call]) -> str:
    return ", ".join(call.name[:80] for call in calls[:8])


@lru_cache(maxsize=4096)
def _schema(encoded: bytes) -> Schema:
    return Schema(msgspec.json.decode(encoded))


def _tools(example: Example) -> Tools:
    listed = example.extra.get("tools") or []
    if not isinstance(listed, list):
        raise ValueError(f"its `tools` are {shown(listed)}, not a list")
    tools = {}
    for tool in listed:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"the tool {shown(tool)} has no `name`")
        tools[function["name"]] = function.get("parameters") or {}
    return tools


def _gold(example: Example) -> list[Call]:
    expected = example.expected
    # Among the rows of a tool dataset, one that offers no tools expects an answer in words.
    if not example.extra.get("tools") and isinstance(expected, str) and not re.match(r'[\s[]*\{\s*"name"', expected):
        return []
    try:
        expected = parse_json(expected) if isinstance(expected, str) else expected
        calls = [
            (call["name"], call.get("arguments") or {})
            for call in ([expected] if isinstance(expected, dict) else expected)
        ]
        gold = [Call(name, parse_json(given) if isinstance(given, str) else given) for name, given in calls]
        if all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in gold):
            return gold
    except (NoJsonError, KeyError, TypeError):
        pass
    raise ValueError(f'`expected` is {shown(expected)}, not a list of {{"name", "arguments"}}, empty for no call')
