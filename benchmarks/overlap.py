"""The overlap scan against a plain Python set of 13-grams, on generated text and chat JSON Lines.

Both read the same file and must find the same planted examples.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

NGRAM = 13
EXAMPLES = 2_000
PLANTED = 20
VOCABULARY = 50_000
WORD = re.compile(r"\w+")


def paragraphs(seed: int) -> Iterator[str]:
    """Words of English length with Zipf's frequencies, capitals, punctuation and some characters beyond ASCII."""
    letters = np.random.default_rng(0)
    lengths = np.clip(letters.normal(2 + np.log(np.arange(1, VOCABULARY + 1)) / 2, 1.5), 2, 14).astype(int)
    words = np.array(["".join(map(chr, letters.integers(97, 123, length))) for length in lengths], dtype=object)
    shares = 1 / np.arange(1, VOCABULARY + 1)
    marks = np.array([" ", ", ", ". ", "’s ", ": "], dtype=object)
    random = np.random.default_rng(seed)
    while True:
        drawn = random.choice(words, (10_000, 100), p=shares / shares.sum())
        drawn += random.choice(marks, drawn.shape, p=[0.885, 0.05, 0.06, 0.002, 0.003])
        for row, length in zip(drawn.tolist(), random.integers(20, 100, len(drawn)), strict=True):
            yield "".join(row[:length]).capitalize().strip()


def as_text(question: str, answer: str) -> str:
    return f"{question}\n{answer}\n"


def as_chat(question: str, answer: str) -> str:
    turns = {"system": "You are a helpful assistant.", "user": question, "assistant": answer}
    return json.dumps({"messages": [{"role": role, "content": text} for role, text in turns.items()]}) + "\n"


def write_training(path: Path, megabytes: int, form: Callable[[str, str], str], planted: list[str]) -> None:
    texts = paragraphs(seed=2)
    with path.open("wb") as file:
        for done, question in enumerate(planted, 1):
            file.write(form(question.upper(), next(texts)).encode())
            while file.tell() < megabytes * 1e6 * done / len(planted):
                file.write(form(next(texts), next(texts)).encode())


def ngrams(text: str) -> Iterator[tuple[str, ...]]:
    words = WORD.findall(text.casefold())
    return zip(*(words[start:] for start in range(NGRAM)), strict=False)


def plain_set(training: Path, questions: list[str]) -> set[str]:
    owners = {gram: str(index) for index, question in enumerate(questions) for gram in ngrams(question)}
    grams, found = set(owners), set()
    with training.open(encoding="utf-8") as file:
        for line in file:
            texts = (
                [turn["content"] for turn in json.loads(line)["messages"]] if training.suffix == ".jsonl" else [line]
            )
            for text in texts:
                found.update(owners[gram] for gram in grams.intersection(ngrams(text)))
    return found


def scan(training: Path, examples: Path) -> tuple[set[str], float, float]:
    """The ids found, the seconds of the whole command, and the peak of its processes' resident memory, summed."""
    command = [sys.executable, "-m", "slmgate", "overlap", str(training), "--against", str(examples), "--json"]
    with tempfile.TemporaryFile() as output:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL, cwd=training.parent)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.2)
        seconds = time.perf_counter() - started
        output.seek(0)
        return {match["id"] for match in json.load(output)["flagged"]}, seconds, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--only", choices=["text", "chat"])
    arguments = parser.parse_args()
    texts = paragraphs(seed=1)
    questions = [next(texts) for _ in range(EXAMPLES)]
    print(
        "| training file | MB | plain set, s | slmgate, s | times faster | peak memory, MB |\n|---|---|---|---|---|---|"
    )
    for name, suffix, form in (("text", ".txt", as_text), ("chat", ".jsonl", as_chat)):
        if arguments.only not in (None, name):
            continue
        with tempfile.TemporaryDirectory() as folder:
            examples, training = Path(folder, "examples.jsonl"), Path(folder, f"training{suffix}")
            examples.write_text("".join(json.dumps({"id": i, "input": q}) + "\n" for i, q in enumerate(questions)))
            write_training(training, arguments.megabytes, form, questions[:PLANTED])
            found, seconds, peak = scan(training, examples)
            started = time.perf_counter()
            expected = plain_set(training, questions)
            plain = time.perf_counter() - started
        if found != expected or len(found) < PLANTED:
            sys.exit(f"The scan found {sorted(found)}, and the plain set {sorted(expected)}.")
        print(
            f"| {name} | {arguments.megabytes} | {plain:.1f} | {seconds:.1f} | {plain / seconds:.1f} | {peak:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
