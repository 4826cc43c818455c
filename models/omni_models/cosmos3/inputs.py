"""What a call hands to the transformer, and the cache that the transformer fills for it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from torch import Tensor

from omni_models.cosmos3.windows import Window
from omni_models.layers.attention import KV
from omni_models.layers.rope import Rope
from omni_models.layers.tensors import join

Text = tuple[int, ...]  # token ids
Layers = tuple[KV, ...]  # the K/V of each layer
Spans = tuple[tuple[int, int], ...]  # each sample's (start, length); equal texts share one


class Geometry(NamedTuple):
    """The properties of a segment that its positions depend on."""

    kind: str
    grid: tuple[int, ...]  # frames, height and width of its latents
    rate: float
    stride: int
    first_frame: int


@dataclass(frozen=True)
class Segment:
    """One run of media tokens in the sequence, for every sample of the batch."""

    latents: Tensor  # [batch, channels, frames, height, width]; audio and actions have a height and width of 1
    kind: Literal["vision", "audio", "action"] = "vision"
    rate: float = 6.0  # latent frames per second
    stride: int = 4  # one step of the time axis lasts `stride / base_fps` seconds
    clean_frames: frozenset[int] = frozenset()  # given frames: they carry no timestep and get no velocity
    domain: int = 0  # for actions: the embodiment whose projections apply
    used_channels: int | None = None  # for actions: the embodiment's width; further channels are zeros
    # Where its frames start on the time axis. If left out 0, or 1 for actions, which sit at the frames they lead to.
    first_frame: int | None = None

    @property
    def geometry(self) -> Geometry:
        first_frame = int(self.kind == "action") if self.first_frame is None else self.first_frame
        return Geometry(self.kind, tuple(self.latents.shape[2:]), self.rate, self.stride, first_frame)

    @property
    def noisy_runs(self) -> list[slice]:
        """The runs of frames to denoise. They are slices, because indexing by a slice copies nothing to the device."""
        bounds = [-1, *sorted(self.clean_frames), self.latents.shape[2]]
        return [slice(before + 1, after) for before, after in pairwise(bounds) if after > before + 1]


@dataclass(frozen=True)
class TextKV:
    """The text tower's K/V without padding. It is never written to, so caches and threads may share it."""

    layers: Layers
    texts: tuple[Text, ...]  # one for each sample
    spans: Spans
    whole: Layers | None = None  # the K/V of several branches, if `layers` is a view into that
    offset: int = 0  # where that view starts

    @classmethod
    def pack(cls, texts: Sequence[Text], computed: Mapping[Text, Layers]) -> "TextKV":
        layers = join_kv([computed[text] for text in dict.fromkeys(texts)])
        return cls(layers, tuple(texts), cls.spans_of(texts))

    @staticmethod
    def spans_of(texts: Sequence[Text]) -> Spans:
        distinct = list(dict.fromkeys(texts))
        ends = dict(zip(distinct, accumulate(map(len, distinct)), strict=True))
        return tuple((ends[text] - len(text), len(text)) for text in texts)

    def shares_storage_with(self, other: "TextKV") -> bool:
        if self.whole is None or other.whole is None:
            return False
        return self.whole[0][0] is other.whole[0][0]

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(length for _, length in self.spans)


def in_one_buffer(texts: Sequence[TextKV]) -> list[TextKV]:
    """The same K/V as views into one buffer, so that a layer's attention is one kernel launch for all branches."""
    if len(texts) == 1 or all(text.shares_storage_with(texts[0]) for text in texts):
        return list(texts)
    whole = join_kv([text.layers for text in texts])
    views = []
    offset = 0
    for text in texts:
        end = offset + length_of(text.layers)
        layers = tuple((k[offset:end], v[offset:end]) for k, v in whole)
        views.append(replace(text, layers=layers, whole=whole, offset=offset))
        offset = end
    return views


def join_kv(parts: Sequence[Layers]) -> Layers:
    """Concatenates several texts' K and V. Edge's third tensor is left out, since media tokens do not read it."""
    layers = []
    for kvs in zip(*parts, strict=True):
        keys = join([kv[0] for kv in kvs])
        values = join([kv[1] for kv in kvs])
        layers.append((keys, values))
    return tuple(layers)


@dataclass(frozen=True)
class MediaTables:
    """RoPE for a branch's media tokens."""

    rope: Rope
    built_for: Hashable  # the text spans and the branch's layout


@dataclass
class TextCache:
    """What stays the same on every step of one branch. It belongs to the caller, never to the model."""

    cached_kv: TextKV | None = None
    cached_freqs_gen: MediaTables | None = None
    # Before prefill, this holds the K/V of cached prefixes, so that only the rest of each text is computed.
    # After prefill, it holds the K/V of the whole texts.
    known: Mapping[Text, Layers] = field(default_factory=dict)
    salt: Hashable = None  # Branches of one forward pass share their texts only if this is equal.


@dataclass(frozen=True)
class Branch:
    """A batch under one guidance condition. Branches share a forward pass, but attend only within a sample."""

    text_ids: Tensor  # [batch, tokens], padded on the right
    text_mask: Tensor  # [batch, tokens]: 1 for a real token
    segments: tuple[Segment, ...]
    cache: TextCache = field(default_factory=TextCache)
    # For transfer: a weight for each control, which is every segment but the last. The weights sum to 1.
    control_weights: tuple[float, ...] = ()
    skipped_layers: frozenset[int] = frozenset()  # of the generation tower, for skip-layer guidance
    window: Window | None = None  # for a causal checkpoint: the pages of one sample, which hold its text's K/V too

    @property
    def batch(self) -> int:
        return len(self.segments[0].latents)

    @property
    def layout(self) -> tuple[tuple[Geometry, ...], bool]:
        return tuple(segment.geometry for segment in self.segments), bool(self.control_weights)


def alike_branches(branches: Sequence[Branch]) -> list[list[Branch]]:
    """Groups neighbours whose segments differ only in their samples, so that one op can embed or project them all."""

    def form(branch: Branch) -> list[Hashable]:
        return [(one.kind, one.latents.shape[1:], one.clean_frames, one.domain) for one in branch.segments]

    groups: list[list[Branch]] = []  # `torch.compile` cannot trace `itertools.groupby` here.
    for branch in branches:
        if not groups or form(branch) != form(groups[-1][0]):
            groups.append([])
        groups[-1].append(branch)
    return groups


def length_of(layers: Layers | None) -> int:
    return len(layers[0][0]) if layers else 0


def text_lengths(branch: Branch) -> tuple[int, ...]:
    """Check the mask and count its real tokens. This reads from the mask's device."""
    ids = branch.text_ids
    mask = branch.text_mask.cpu()
    batch = branch.batch
    if mask.ndim != 2 or mask.shape != ids.shape or len(mask) != batch:
        shapes = f"{list(ids.shape)} and {list(mask.shape)}"
        raise ValueError(f"`text_ids` and `text_mask` must both be [batch = {batch}, tokens], got {shapes}.")
    real = mask == 1
    is_binary = (real | (mask == 0)).all()
    starts_with_one = real[:, :1].sum() == batch
    is_padded_on_the_right = (real[:, :-1] >= real[:, 1:]).all()
    if not (is_binary and starts_with_one and is_padded_on_the_right):
        raise ValueError("Each row of `text_mask` must be one or more ones, followed only by zeros.")
    return tuple(real.sum(1).tolist())


def real_texts(branch: Branch) -> list[Text]:
    lengths = text_lengths(branch)
    return [tuple(row[:length]) for row, length in zip(branch.text_ids.tolist(), lengths, strict=True)]
