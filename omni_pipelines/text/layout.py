"""Where a prompt's media lie among its tokens, and what that means for cache keys and RoPE positions."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from omni_models.vision.spec import VisionSpec
from omni_pipelines.kv.tree import tagged
from omni_pipelines.text.parts import Media

Position = tuple[int, int, int]  # time, row and column. Text has the same number on all three.


class Span(NamedTuple):
    """A run of tokens that stand for rows of the vision tower's output."""

    start: int  # in the prompt
    end: int
    media: Media
    first_row: int


class PromptLayout:
    """A prompt. An image takes fewer positions than tokens, so after one a token's position is not its index."""

    def __init__(self, ids: Sequence[int] = ()) -> None:
        self.ids: list[int] = []
        self.keys: list[int] = []  # for the prefix cache
        self.spans: list[Span] = []
        self.last_turn_start = 0  # in a chat, where the turn starts that the model is to write
        self._positions: list[Position] = []  # up to the end of the last span
        self._shift = 0  # a later token's position, minus its index
        self.add_text(ids)

    @property
    def boundaries(self) -> list[int]:
        """Where later prompts are likely to leave this one.

        Another question may follow the last image, and a chat template may rewrite the last turn to drop its thought.
        """
        media_end = self.spans[-1].end if self.spans else 0
        return [media_end, self.last_turn_start]

    def add_text(self, ids: Sequence[int]) -> None:
        self.ids += ids
        self.keys += ids

    def add_media(self, token: int, media: Media, first_row: int, offsets: Sequence[Position]) -> None:
        start = len(self.ids)
        origin = start + self._shift
        self._positions += self.positions(len(self._positions), start)
        self._positions += [(origin + time, origin + row, origin + column) for time, row, column in offsets]
        self.ids += [token] * len(offsets)
        self.keys += [tagged(token, media.digest)] * len(offsets)
        self.spans.append(Span(start, len(self.ids), media, first_row))
        self._shift = origin + max(map(max, offsets)) + 1 - len(self.ids)

    def positions(self, start: int, end: int) -> list[Position]:
        """Of the tokens from `start` to `end`, which may lie past the prompt."""
        later = range(max(start, len(self._positions)) + self._shift, end + self._shift)
        return self._positions[start:end] + [(at, at, at) for at in later]

    def spans_in(self, start: int, end: int) -> Iterator[Span]:
        """The parts of the spans that lie from `start` to `end`."""
        for span in self.spans:
            if span.start < end and start < span.end:
                skipped = max(0, start - span.start)
                yield Span(span.start + skipped, min(end, span.end), span.media, span.first_row + skipped)


def framing(media: Media, spec: VisionSpec, token_texts: Sequence[str]) -> str:
    """What stands for the media in the chat's text: a placeholder for each span, between its start and end tokens."""
    start, end, image, video = token_texts
    if media.seconds is None:
        return start + image + end
    if spec.family.has_timestamps:
        return "".join(f"<{seconds:.1f} seconds>{start}{video}{end}" for seconds in media.seconds)
    return start + video + end


def expanded(ids: Sequence[int], all_media: Sequence[Media], spec: VisionSpec) -> PromptLayout:
    """The layout of a prompt that has the `framing` of each of the media, in their order."""
    spans = [(media, *span) for media in all_media for span in _spans_of(media, spec)]
    placeholders = [at for at, token in enumerate(ids) if token in (spec.image_token_id, spec.video_token_id)]
    if len(placeholders) != len(spans):
        raise ValueError("The model's chat template drops or repeats an image or a video.")
    layout, text_start = PromptLayout(), 0
    for at, (media, first_row, offsets) in zip(placeholders, spans, strict=True):
        layout.add_text(ids[text_start:at])
        layout.add_media(ids[at], media, first_row, offsets)
        text_start = at + 1
    layout.add_text(ids[text_start:])
    return layout


def _spans_of(media: Media, spec: VisionSpec) -> list[tuple[int, list[Position]]]:
    """Each span's first row, and its tokens' positions from the span's own start."""
    groups = len(media.frames) // spec.temporal_patch_size
    rows, columns = (range(side // spec.token_side) for side in media.frames.shape[2:])
    if spec.family.has_timestamps:
        offsets = list(product([0], rows, columns))
        return [(group * len(offsets), offsets) for group in range(groups)]
    step = 1 if spec.tokens_per_second is None else spec.tokens_per_second * media.seconds_per_group
    times = [int(group * step) for group in range(groups)]
    return [(0, list(product(times, rows, columns)))]
