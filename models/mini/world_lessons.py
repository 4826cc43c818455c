"""What `mini-world` is asked in a training step, and the replay buffer that feeds it its own frames."""

from dataclasses import dataclass, fields
from random import Random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers import Cosmos3OmniTransformer
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from mini.latent_bank import LatentBank
from mini.latents import CELLS
from mini.padded_forward import Frames, Prefix, predict_velocity, read_text, store_frame, tokenize
from mini.phrasing import describe, describe_nothing
from mini.scenes import PLACES, TABLES, TURNS, random_scene
from mini.world import BODIES, CHUNK, HIGHEST, KINDS, LOWEST, SPEED, scene_of, travel

SIGMAS = [1.0, 15 / 16, 5 / 6, 5 / 8]  # the published sampler's, and the only ones trained
SIGMA_SHARES = torch.tensor([0.35, 0.15, 0.15, 0.35])
BATCH = 8
DRAWS = 2  # futures for each past, which halves the clean passes' share of the work
REPLAY = 256
PROMPTS = 512
HALF_FRAME = 32  # patches


@dataclass
class Pasts:
    """What the window holds of some worlds: frame 0, and the two frames of the last chunk."""

    kinds: Tensor  # [batch]
    patches: Tensor  # [batch, 3, patches, patch]
    positions: Tensor  # [batch, 3, 2]
    actions: Tensor  # [batch, 3, 2]

    def __getitem__(self, rows: Tensor) -> "Pasts":
        return Pasts(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __setitem__(self, rows: Tensor, other: "Pasts") -> None:
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(other, field.name)


class Stored(NamedTuple):
    chosen: Tensor  # [batch, patches]: the patches that this step trains on
    last: Frames
    prefix: Prefix  # what the next chunk sees
    states: list[Tensor]  # of the last frame


def _random_actions(count: int) -> Tensor:
    """[count, CHUNK, 2]. Most are what arrow keys give, and half are held for the whole chunk."""
    keys, analogue = torch.randint(-1, 2, (count, CHUNK, 2)).float(), 2 * torch.rand(count, CHUNK, 2) - 1
    actions = torch.where(torch.rand(count, 1, 1) < 0.7, keys, analogue)
    return torch.where(torch.rand(count, 1, 1) < 0.5, actions[:, :1], actions)


def _true_pasts(bank: LatentBank, count: int) -> Pasts:
    kinds, actions = torch.randint(len(KINDS), (count,)), _random_actions(count)
    spots = (LOWEST + (HIGHEST - LOWEST) * (1.1 * torch.rand(count, 2, 2) - 0.05)).round().clamp(LOWEST, HIGHEST)
    positions = torch.cat([spots[:, :1], travel(spots[:, 1], actions)], 1)
    return Pasts(kinds, bank(kinds[:, None], positions), positions, F.pad(actions, (0, 0, 1, 0)))


def _offsets(cells: Tensor, positions: Tensor) -> Tensor:
    """From each patch's centre to the middle of the solid, in patches."""
    return (positions[..., None, :] - torch.tensor([0, 18])) / 16 - (cells.flip(-1) + 0.5)


def _choose_patches(positions: Tensor, count: int) -> Tensor:
    """The patches around the solid, and a few others. The rest are only wall and table, and cost as much."""
    distances = _offsets(CELLS, positions).norm(dim=-1)
    is_near = distances.argsort().argsort() < 0.8 * count
    return (is_near + torch.rand_like(distances)).topk(count).indices


def _frames(patches: Tensor, chosen: Tensor, indexes: Tensor, actions: Tensor) -> Frames:
    chosen = chosen[:, None].expand(-1, patches.shape[1], -1)
    return Frames(patches.take_along_dim(chosen[..., None], 2), CELLS[chosen], indexes, actions)


class Student(nn.Module):
    """The transformer, and linear probes that ask its early layers where the solid is and what the actions say."""

    def __init__(self, model: Cosmos3OmniTransformer, tokenizer: PreTrainedTokenizerFast, bank: LatentBank) -> None:
        super().__init__()
        self.model, self.tokenizer, self.bank = model, tokenizer, bank
        probes = {name: nn.Linear(model.config.hidden_size, 2 + len(BODIES)) for name in ("seen", "told", "planned")}
        self.probes = nn.ModuleDict(probes)
        self.replay = _true_pasts(bank, REPLAY)
        self.text = self._read([_any_prompt(Random(n)) for n in range(PROMPTS)])

    @torch.no_grad()
    def _read(self, prompts: list[str]) -> Prefix:
        ids, lengths = tokenize(self.tokenizer, prompts)
        states = read_text(self.model, ids, len(self.model.layers))
        return Prefix([(k, v) for _, k, v in states], lengths, ids.shape[1])

    def _any_text(self) -> Prefix:
        """Prompts that have nothing to do with the frames, so that a world follows only what it shows."""
        rows = self.text.text_lengths.argsort().roll(-int(torch.randint(PROMPTS // BATCH, ())) * BATCH)[:BATCH]
        lengths = self.text.text_lengths[rows]
        width = int(lengths.max())
        return Prefix([(k[rows, :, :width], v[rows, :, :width]) for k, v in self.text.kv], lengths, width)

    def losses(self, rng: Random, *, whole: float, replayed: float, probed: float) -> dict[str, Tensor]:
        """The losses of one training step.

        Args:
            whole: The share of steps that take every patch of their frames.
            replayed: The share of pasts that the model drew itself.
            probed: The weight of the probes' losses.
        """
        count = len(CELLS) if rng.random() < whole else HALF_FRAME
        if rng.random() < 0.07:
            return self._first_frame_loss(rng)
        slots = torch.randperm(REPLAY)[:BATCH]
        pasts, is_replayed = _true_pasts(self.bank, BATCH), torch.rand(BATCH) < replayed
        pasts[is_replayed] = self.replay[slots[is_replayed]]
        store_past = self._store_frame_0 if rng.random() < 0.12 else self._store_window
        chosen, last, prefix, seen = store_past(pasts, count)

        rows = torch.arange(BATCH).repeat_interleave(DRAWS)
        futures, actions = pasts[rows], _random_actions(len(rows))
        path = travel(futures.positions[:, 2], actions)
        truth = self.bank(futures.kinds[:, None], path)
        # The sampler adds noise to its last guess, which is a little off. A model that trusts it keeps that error.
        guess = self.bank(futures.kinds[:, None], path + 0.7 * torch.randn_like(path))
        chunk = _frames(guess, chosen[rows], last.indexes[rows] + torch.arange(1, CHUNK + 1), actions)
        drawn, states = self._denoise(prefix.repeat(DRAWS), chunk)
        index = chosen[rows, None, :, None].expand_as(drawn)

        futures.patches[:, 1:] = truth.scatter(2, index, drawn.detach())
        futures.positions[:, 1:], futures.actions[:, 1:] = path, actions
        self._remember(slots, futures[torch.arange(0, len(rows), DRAWS)])

        moves = (actions.cumsum(1) * SPEED / 8)[:, :, None].expand_as(chunk.cells)
        offsets, next_offsets = _offsets(last.cells, pasts.positions[:, 2:]), _offsets(chunk.cells, path)
        return {
            "frames": 10 * F.mse_loss(drawn, truth.gather(2, index)) * count / HALF_FRAME,
            "seen": probed * self._probe("seen", seen[1], offsets, offsets, pasts.kinds),
            "told": probed * self._probe("told", states[1], moves, next_offsets, futures.kinds),
            "planned": probed * self._probe("planned", states[3], next_offsets, next_offsets, futures.kinds),
        }

    def _store_frame_0(self, pasts: Pasts, count: int) -> Stored:
        """Takes the worlds back to their start."""
        pasts.patches[:, 2], pasts.positions[:, 2], pasts.actions[:, 2] = pasts.patches[:, 0], pasts.positions[:, 0], 0
        chosen = _choose_patches(pasts.positions[:, 2], count)
        first = _frames(pasts.patches[:, 2:], chosen, torch.zeros(BATCH, 1).long(), pasts.actions[:, 2:])
        return Stored(chosen, first, *store_frame(self.model, self._any_text(), first))

    def _store_window(self, pasts: Pasts, count: int) -> Stored:
        """The last frame is up to 2,000 frames after the sink. Only its pass has gradients."""
        self._damage(pasts)
        chosen, around_sink = (_choose_patches(pasts.positions[:, frame], count) for frame in (2, 0))
        now = CHUNK * (1000 ** torch.rand(BATCH, 1)).long()
        sink = _frames(pasts.patches[:, :1], around_sink, 0 * now, pasts.actions[:, :1])
        older = _frames(pasts.patches[:, 1:2], chosen, now - 1, pasts.actions[:, 1:2])
        last = _frames(pasts.patches[:, 2:], chosen, now, pasts.actions[:, 2:])
        with torch.no_grad():
            prefix, _ = store_frame(self.model, self._any_text(), sink)
            prefix, _ = store_frame(self.model, prefix, older)
        prefix, states = store_frame(self.model, prefix, last)
        return Stored(chosen, last, prefix.without(count + 1, 2 * (count + 1)), states)  # `older` leaves the window

    def _damage(self, pasts: Pasts) -> None:
        """Blends another solid into some last chunks. Only frame 0 then tells what the solid should be."""
        same_table = pasts.kinds - pasts.kinds % (len(KINDS) // len(TABLES))
        same_colour = pasts.kinds - pasts.kinds % len(BODIES)
        recoloured = same_table + torch.randint(len(KINDS) // len(TABLES), (BATCH,))
        others = torch.where(torch.rand(BATCH) < 0.3, recoloured, same_colour + torch.randint(len(BODIES), (BATCH,)))
        shares = 0.6 * torch.rand(BATCH) * (torch.rand(BATCH) < 0.15)
        pasts.patches[:, 1:].lerp_(self.bank(others[:, None], pasts.positions[:, 1:]), shares[:, None, None, None])

    def _denoise(self, prefix: Prefix, frames: Frames) -> tuple[Tensor, list[Tensor]]:
        """One step of the sampler from a random noise level: the clean patches that it predicts."""
        sigmas = torch.tensor(SIGMAS)[SIGMA_SHARES.multinomial(len(frames.patches), replacement=True)]
        noisy = frames.patches.lerp(torch.randn_like(frames.patches), sigmas[:, None, None, None])
        inputs = Frames(noisy, frames.cells, frames.indexes, frames.actions)
        velocity, states = predict_velocity(self.model, prefix, inputs, 1000 * sigmas, frames.indexes >= 0)
        return noisy - sigmas[:, None, None, None] * velocity, states

    def _remember(self, slots: Tensor, pasts: Pasts) -> None:
        """The next target follows from where the solid was drawn, and not from where it should have been."""
        pasts.positions[:, 2] = self.bank.locate(pasts.patches[:, 2], pasts.kinds, pasts.positions[:, 2])
        self.replay[slots] = pasts

    def _probe(self, name: str, state: Tensor, wanted: Tensor, offsets: Tensor, kinds: Tensor) -> Tensor:
        is_near = offsets.norm(dim=-1) < 2.2
        answers = self.probes[name](F.rms_norm(state[is_near], state.shape[-1:]))
        bodies = (kinds % len(BODIES))[:, None, None].expand_as(is_near)[is_near]
        return F.l1_loss(answers[:, :2], wanted[is_near]) + 0.1 * F.cross_entropy(answers[:, 2:], bodies)

    def _first_frame_loss(self, rng: Random) -> dict[str, Tensor]:
        """Frame 0 from the prompt alone. Four steps cannot choose among poses, so each place has one."""
        usual = [kind for kind, (_, _, (_, radius, turn)) in enumerate(KINDS) if radius == 24 and turn != TURNS[1]]
        kinds = rng.choices(usual, k=BATCH * DRAWS)
        spots = [(32 * rng.randint(1, len(PLACES)), 96) for _ in kinds]
        prompts = [describe(rng, scene_of(kind, *spot))[0] for kind, spot in zip(kinds, spots, strict=True)]
        truth = self.bank(torch.tensor(kinds), torch.tensor(spots).float())[:, None]
        zeros = torch.zeros(len(kinds), 1, 2)
        frames = Frames(truth, CELLS.expand(len(kinds), 1, -1, -1), zeros[..., 0].long(), zeros)
        return {"first": 10 * F.mse_loss(self._denoise(self._read(prompts), frames)[0], truth)}


def _any_prompt(rng: Random) -> str:
    if rng.random() < 0.1:
        return describe_nothing(rng)[0]
    return describe(rng, random_scene(rng, 1), rng.choice([None, None, "left", "right"]))[0]
