"""The questions that an LLM judge is asked, and what each answer to them is worth."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from omni_pipelines.judging.samples import Brief
from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import require_within

QUESTIONS = {
    "adherence": "A generator was given this prompt:\n{prompt}\n"
    "Does the result show all that the prompt asks for, with the right objects, numbers, colours, places and actions?",
    "physics": "Could this have been recorded in the real world? Check whether objects keep their shape and number, "
    "rest and fall as gravity demands, touch without passing through each other, and move without jumps. "
    "Rate it from 1 to 5, where 1 is plainly impossible, 3 has small faults, and 5 has none.",
}
_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")
_ONE_TO_FIVE = re.compile(r"\b1\s*(\([^()]*\)\s*)?(to|and|through|[-–—]|\.\.)\s*5\b|\bone to five\b", re.IGNORECASE)
_CLOSED = re.compile(r"(is|are|was|were|does|do|did|has|have)\b", re.IGNORECASE)
_OPEN = re.compile(r"(what|which|who|where|why|how|describe|count|list|rate|score|grade|on a scale)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Scale:
    instruction: str
    worth: Mapping[str, float]  # of each answer, from 0 to 1


YES_OR_NO = Scale("Answer Yes or No.", {"Yes": 1.0, "yes": 1.0, "No": 0.0, "no": 0.0})
ONE_TO_FIVE = Scale("Answer with one digit from 1 to 5.", {str(grade): (grade - 1) / 4 for grade in range(1, 6)})


@dataclass(frozen=True)
class Question:
    template: str
    scale: Scale

    def text_for(self, brief: Brief) -> str:
        """A value is never searched for fields, so the braces of a JSON prompt stay as they are."""
        values = {**brief.labels, "prompt": brief.prompt}
        characters = 0

        def fill(field: re.Match[str]) -> str:
            nonlocal characters
            if field[1] is None:
                return field[0][0]
            if values.get(field[1]) is None:
                known = ", ".join(f"{{{name}}}" for name, value in values.items() if value is not None)
                raise ArgumentError("`ask` has {}, but the sample has no such label. It has {}.", field[0], known)
            text = str(values[field[1]])
            characters += len(text)
            require_within("prompt_characters", characters, Message("`ask`, filled,"))
            return text

        return f"{_FIELD.sub(fill, self.template)}\n{self.scale.instruction}"


def read_questions(ask: str | Sequence[str] | None) -> list[Question]:
    texts = ask if isinstance(ask, list | tuple) else ["adherence" if ask is None else ask]
    require_within("questions", len(texts), Message("`ask`"))
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ArgumentError("`ask` should be a question, or a list of them (got {}).", shown(ask))
    return [_question(QUESTIONS.get(str(text), str(text)).strip()) for text in texts]


def _question(template: str) -> Question:
    require_within("prompt_characters", len(template), Message("`ask`"))
    if re.fullmatch(r"[a-zA-Z_-]*", template):
        raise ArgumentError("`ask` should be a question, {} (got {!r}).", " or ".join(QUESTIONS), template)
    sentences = re.split(r"(?<=[.?!])\s+|\n+", template)
    # "Are there 1 to 5 cubes?" names no scale.
    if any(_ONE_TO_FIVE.search(sentence) and not _CLOSED.match(sentence) for sentence in sentences):
        return Question(template, ONE_TO_FIVE)
    if any(map(_OPEN.match, sentences)) and not any(map(_CLOSED.match, sentences)):
        raise ArgumentError(
            '`ask` should be a yes-or-no question, or ask for a grade "from 1 to 5" (got {}).', shown(template)
        )
    return Question(template, YES_OR_NO)
