"""Exact match and speed of any checkpoint on questions in GSM8K's format: `python -m benchmarks.answers MODEL FILE`."""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import tyro

from omni_pipelines import TextPipeline
from omni_pipelines.apps.cli.placement import Placement
from omni_pipelines.media.text_files import read_text

_NUMBER = re.compile(r"(?<!\w)-?\d+(?:,\d{3})*(?:\.\d+)?")


def is_right(text: str, answer: str) -> bool:
    """What follows `####` in the answer is expected. A number is matched by the text's boxed or last one."""
    expected = answer.rpartition("####")[2].strip()
    given = (re.findall(r"\\boxed\{(.*)\}", text) or [text.rpartition("####")[2]])[-1]
    if not _NUMBER.fullmatch(expected):
        return given.strip() == expected
    numbers = [Decimal(number.replace(",", "")) for number in _NUMBER.findall(given)]
    return numbers[-1:] == [Decimal(expected.replace(",", ""))]


def read_questions(path: Path) -> list[tuple[str, str]]:
    pairs = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            pairs += [(str((row := json.loads(line))["question"]), str(row["answer"]))] if line.strip() else []
        except (ValueError, KeyError, TypeError):
            raise SystemExit(f"{path}, line {number}: expected an object with `question` and `answer`.") from None
    if not pairs:
        raise SystemExit(f"{path} has no questions.")
    return pairs


def main(
    model: tyro.conf.Positional[str],
    questions: tyro.conf.Positional[Path],
    placement: tyro.conf.OmitArgPrefixes[Placement],
    limit: int | None = None,
    batch_size: int = 32,
    suffix: str = "",
    settings: str = "{}",
) -> None:
    """Ask each question as a chat, greedily.

    Args:
        limit: Only the first so many.
        suffix: Put after each question, such as a request to box the answer.
        settings: JSON for the call, such as '{"threshold": 0.9, "max_new_tokens": 512}'.
    """
    pairs = read_questions(questions)[:limit]
    llm = TextPipeline.from_pretrained(model, max_batch_size=batch_size, **placement.load_options())
    chosen: dict[str, Any] = {"temperature": 0} | json.loads(settings)
    llm("Hello", each=[{"max_new_tokens": 2}], **chosen)  # warms up
    output = llm([[{"role": "user", "content": question + suffix}] for question, _ in pairs], **chosen)
    right = sum(is_right(text, answer) for text, (_, answer) in zip(output.texts, pairs, strict=True))
    tokens = sum(map(len, output.token_ids))
    speed = f"{tokens / sum(output.passes):.2f} tokens per forward, {tokens / output.seconds:.1f} tokens per second"
    print(f"exact match {right} of {len(pairs)} ({right / len(pairs):.1%}), {speed}")


if __name__ == "__main__":
    tyro.cli(main)
