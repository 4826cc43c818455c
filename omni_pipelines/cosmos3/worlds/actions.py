"""A world model's actions, from the rows that a caller gives to those that the model reads."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_pipelines.media.action_statistics import Normalizer, read_normalizer
from omni_pipelines.media.actions import read_actions
from omni_pipelines.media.text_files import read_json_file
from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.files import is_path
from omni_pipelines.spec.limits import require_within

_NORMALIZED_SPACE = "normalized_unified_v1"  # cosmos-framework's name for rows that are normalized already

# The published layout has 59 values: the camera's pose, and for each hand the wrist's pose, fingertips and gripper.
_POSES = (0, 9, 34)
_IDENTITY_POSE = (0, 0, 0, 1, 0, 0, 0, 1, 0)  # a translation, and the first two columns of a rotation
_USED_SLOTS = {  # by domain
    2: [*range(9)],
    3: [*range(33), *range(34, 58)],
    15: [*range(18), *range(33, 43), 58],
    16: [*range(9, 18), *range(33, 43), 58],
    22: [*range(18), *range(33, 43), 58],
}

Domains = str | Sequence[str] | None  # a name for all rows or one for each, or None for the checkpoint's default


class Actions(NamedTuple):
    rows: Tensor  # [rows, width], normalized
    domains: Sequence[int]  # of each row

    def part(self, start: int, count: int) -> "Actions":
        """Past the end, the last row is repeated."""
        indexes = [min(index, len(self.rows) - 1) for index in range(start, start + count)]
        return Actions(self.rows[indexes], [self.domains[index] for index in indexes])


class WorldActionSpace:
    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.world is not None
        self._conditioning = checkpoint.world.conditioning
        self._statistics = checkpoint.defaults.action_statistics
        self.width = self._conditioning.action_width

    def read(self, source: Any, domain_name: Domains, *, normalized: bool, prompts: int = 1) -> list[Actions]:
        """From rows, cosmos-framework's object around them, or a JSON file. One for all prompts, or one for each."""
        content = read_json_file(Path(source).expanduser()) if is_path(source) else source
        if isinstance(content, Mapping) and "action" in content:
            if content.get("action_space") != _NORMALIZED_SPACE:
                raise ArgumentError("An object in `actions` should have the action_space {!r}.", _NORMALIZED_SPACE)
            if domain_name is not None and "domain_names" in content:
                raise ArgumentError("`actions` has its own domain_names, so leave `domain_name` out.")
            source, domain_name, normalized = content["action"], content.get("domain_names", domain_name), True
            if not isinstance(source, list | tuple) and not hasattr(source, "shape"):
                raise ArgumentError("An object in `actions` should have a list of rows as its action.")

        batch = read_actions(source, (self.width,), prompts)
        count = batch.shape[1]
        require_within("world_frames", count + 1, Message("The video of `actions`"))
        domains = self.domains(domain_name, count)
        return [Actions(self._for_model(rows, domains, normalized=normalized), domains) for rows in batch]

    def domains(self, domain_name: Domains, rows: int) -> list[int]:
        known = self._conditioning.embodiments
        given = self._conditioning.default_embodiment if domain_name is None else domain_name
        names = list(given) if isinstance(given, list | tuple) else [given]
        if len(names) not in (1, rows):
            raise ArgumentError("`domain_name` should be one name, or one for each of {} rows.", rows)
        domains = []
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise ArgumentError("`domain_name` should be one of {} (got {}).", ", ".join(known), shown(name))
            domains.append(known[name].domain_id)
        return domains * (rows // len(domains))

    def used_slots(self, domain: int) -> list[int]:
        """Those of a row that mean something in this domain."""
        has_mask = self._conditioning.layout is not None and domain in _USED_SLOTS
        return _USED_SLOTS[domain] if has_mask else list(range(self.width))

    def still(self, domain_name: str | None, *, normalized: bool) -> Tensor:
        """The row that stands still. Fingertips and grippers are positions and not moves, so they are mid-range."""
        row = torch.zeros(self.width)
        if self._conditioning.layout is not None:
            row = self._normalizer().centre.clone()
            for start in _POSES:
                row[start : start + len(_IDENTITY_POSE)] = torch.tensor(_IDENTITY_POSE)
        if not normalized:
            return row
        return self._for_model(row[None], self.domains(domain_name, 1), normalized=False)[0]

    def _for_model(self, rows: Tensor, domains: Sequence[int], *, normalized: bool) -> Tensor:
        if not rows.isfinite().all():
            raise ArgumentError("`actions` has a value that is too large for float32.")
        if self._conditioning.normalizer is None:
            if rows.abs().max() > 1:
                raise ArgumentError(
                    "`actions` should lie from -1 to 1 (got {:g}).", rows.flatten()[rows.abs().argmax()]
                )
        elif not normalized:
            rows = (self._normalizer().to_model(rows.double()).asinh() / math.asinh(1)).float()

        is_unused = torch.zeros_like(rows, dtype=torch.bool)
        for domain in set(domains):
            unused = torch.ones(self.width, dtype=torch.bool)
            unused[self.used_slots(domain)] = False
            is_unused[torch.tensor(domains) == domain] = unused
        if normalized and rows[is_unused].any():
            row, slot = (rows * is_unused).nonzero()[0].tolist()
            raise ArgumentError("Row {} of `actions` should have 0 in slot {}, which its domain lacks.", row, slot)
        return rows.masked_fill(is_unused, 0)

    def _normalizer(self) -> Normalizer:
        if self._statistics is None:
            raise ArgumentError(
                "The checkpoint lacks the file of action statistics that its config names. "
                "Give `actions` that are normalized already, and set `normalized`."
            )
        return read_normalizer(self._statistics, "quantile", self.width)
