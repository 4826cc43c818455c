"""Scores `mini-world` on rollouts that it has not seen: `python -m mini.evaluate_world`."""

from dataclasses import dataclass, replace
from itertools import product
from random import Random

import torch
import tyro
from torch import Tensor

from mini.evaluate import held_out, load
from mini.scenes import Scene, draw
from mini.scorer import locate, look, shows
from mini.world import HIGHEST, KINDS, LOWEST, SPEED, STEP, scene_of, travel
from omni_pipelines import Cosmos3WorldPipeline

TOLERANCE = 8  # pixels
KEYS = [key for key in product((-1.0, 0.0, 1.0), repeat=2) if any(key)]


@dataclass(frozen=True)
class Rollout:
    scene: Scene
    actions: Tensor  # [frames - 1, 2]
    frames: Tensor  # [frames, 3, height, width]

    def moves(self) -> Tensor:
        """How far the solid is from its start, in each later frame."""
        centres = torch.tensor([locate(frame) for frame in self.frames])
        return centres[1:] - centres[0]

    def worst_error(self) -> float:
        """The greatest distance from the commanded path. It is infinite if the solid is ever lost."""
        start = _foot(self.scene)
        return float((start + self.moves() - travel(start, self.actions)).norm(dim=1).nan_to_num(torch.inf).max())

    def keeps_solid(self) -> bool:
        """Whether every frame has one solid, of the right colour and shape."""
        (solid,) = self.scene.solids
        return all([(s.colour, s.shape) for s in look(frame)] == [(solid.colour, solid.shape)] for frame in self.frames)


def _foot(scene: Scene) -> Tensor:
    return torch.tensor([scene.solids[0].x, scene.solids[0].y]).float()


def steer(rng: Random, scene: Scene, count: int, *, analogue: bool = False, edges: bool = False) -> Tensor:
    """Runs of one to eight equal actions, with turns, reversals and pauses between them.

    An edge would stop a solid that is ahead of its path and so hide the error. Without `edges`, none is pushed against.
    """
    actions: list[Tensor] = []
    position, heading = _foot(scene), torch.tensor(rng.choice(KEYS))
    while len(actions) < count:
        turn = torch.tensor([rng.uniform(-1, 1), rng.uniform(-1, 1)] if analogue else rng.choice(KEYS))
        heading = -heading if rng.random() < 0.25 else turn
        action, longest = (torch.zeros(2), 4) if rng.random() < 0.15 else (heading, 8)
        for _ in range(rng.randint(1, longest)):
            ahead = position + STEP * action
            if not edges and not torch.equal(ahead, ahead.clamp(LOWEST, HIGHEST)):
                break
            position = ahead
            actions.append(action)
    return torch.stack(actions[:count])


def roll_out(
    sim: Cosmos3WorldPipeline, scene: Scene, actions: Tensor, seed: int, image: Tensor | None = None
) -> Rollout:
    (solid,) = scene.solids
    prompt = f"A {solid.colour} {solid.shape} on a {scene.table} table."
    first = draw(scene) if image is None else image
    (frames,) = sim(prompt, image=first, actions=actions, seed=seed, output_type="pt").frames
    return Rollout(scene, actions, frames.cpu())


def unseen_rollouts(sim: Cosmos3WorldPipeline, count: int, frames: int, **steering: bool) -> list[Rollout]:
    rng = Random(f"unseen {frames} {steering}")
    bounds = torch.stack([LOWEST, HIGHEST], 1).int().tolist()
    scenes = [scene_of(rng.randrange(len(KINDS)), *(rng.randint(*axis) for axis in bounds)) for _ in range(count)]
    return [roll_out(sim, scene, steer(rng, scene, frames, **steering), seed) for seed, scene in enumerate(scenes)]


def measure_speed(sim: Cosmos3WorldPipeline, action: tuple[float, float], count: int) -> float:
    """Pixels a frame in the action's direction, over eight frames across the middle of the table."""
    rng, direction = Random(f"speed {action}"), STEP / SPEED * torch.tensor(action)
    start = ((LOWEST + HIGHEST) / 2 - 4 * SPEED * direction).int().tolist()
    scenes = [scene_of(rng.randrange(len(KINDS)), *start) for _ in range(count)]
    moves = [roll_out(sim, scene, torch.tensor([action] * 8), seed).moves()[-1] for seed, scene in enumerate(scenes)]
    return float(torch.stack(moves).mean(0) @ direction / direction.norm() / 8)


def rollouts_from_mini(sim: Cosmos3WorldPipeline, count: int, device: str) -> list[Rollout]:
    """Each starts from an image that `mini` generated. A prompt leaves the solid's y open, so it is measured."""
    rng, (prompts, scenes) = Random("from mini"), zip(*held_out(count, 1), strict=True)
    images = load("mini", device)(prompts, seed=0, output_type="pt").images
    rollouts = []
    for seed, (scene, image) in enumerate(zip(scenes, images, strict=True)):
        (solid,) = scene.solids
        lower_by = round(locate(image)[1] - locate(draw(scene))[1])
        shown = replace(scene, solids=(replace(solid, y=solid.y + lower_by),))
        rollouts.append(roll_out(sim, shown, steer(rng, shown, 24), seed, image))
    return rollouts


def score_first_frames(sim: Cosmos3WorldPipeline, count: int) -> list[bool]:
    return [
        shows(sim(prompt, actions=torch.zeros(2, 2), seed=seed, output_type="pt").frames[0][0].cpu(), scene)
        for seed, (prompt, scene) in enumerate(held_out(count, 1))
    ]


def _report(name: str, rollouts: list[Rollout]) -> None:
    errors = torch.tensor([rollout.worst_error() for rollout in rollouts])
    print(
        f"{name}: of {len(rollouts)}, {int((errors <= TOLERANCE).sum())} stay within {TOLERANCE} pixels "
        f"(median {errors.median():.1f}, worst {errors.max():.1f}) "
        f"and {sum(rollout.keeps_solid() for rollout in rollouts)} keep their colour and shape",
        flush=True,
    )


def main(model: str = "mini-world", count: int = 100, device: str = "cpu") -> None:
    """Print how fast the solid moves, how well it follows its path, and whether it stays the same solid.

    Args:
        count: The number of rollouts in the main test. The others take a fifth as many.
    """
    sim = Cosmos3WorldPipeline.from_pretrained(model, device_map=device)
    sim.set_progress_bar_config(disable=True)
    few = max(1, count // 5)
    for name, action in {"right": (1.0, 0.0), "left": (-1.0, 0.0), "up": (0.0, 1.0), "down": (0.0, -1.0)}.items():
        print(f"{name}: {measure_speed(sim, action, max(1, few // 4)):.2f} pixels a frame", flush=True)
    _report("24 frames of arrow keys", unseen_rollouts(sim, count, 24))
    _report("24 frames of fractional actions", unseen_rollouts(sim, few, 24, analogue=True))
    _report("24 frames from an image of mini's", rollouts_from_mini(sim, few, device))
    _report("200 frames, with edges", unseen_rollouts(sim, few, 200, edges=True))
    print(f"frame 0 from the prompt alone: {sum(score_first_frames(sim, count))} of {count} right")


if __name__ == "__main__":
    tyro.cli(main)
