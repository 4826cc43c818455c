"""Trains `mini`'s transformer: first to read, then flow matching on images and videos together."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from random import Random

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan, Cosmos3OmniTransformer
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from mini.latents import CELLS, encode, patchify
from mini.padded_forward import Frames, Prefix, predict_velocity, read_text, tokenize
from mini.phrasing import Claims, add_metadata, describe, describe_nothing
from mini.scenes import COLOURS, MOTIONS, PLACES, SHAPES, TABLES, TURNS, VIDEO_FRAMES, Scene, moved, random_scene
from mini.training import fast_precision, fit

CONFIG = {
    "hidden_size": 160,
    "intermediate_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "latent_channel": 8,
    "patch_latent_dim": 32,
    "rope_theta": 400.0,
    "rope_axes_dim": [10, 3, 3],
    "unified_3d_mrope_temporal_modality_margin": 4,
    "enable_fps_modulation": False,
    "base_fps": 8,
    "timestep_scale": 0.01,
}
READING_STEPS = 1500
DRAWING_STEPS = 8000
READING_DEPTH = 3  # after this many layers the last text token must hold the prompt's claims
DRAWS = 2  # noise levels per prompt in a batch of images, which halves the text tower's share of the work
ANSWERS = ["absent", None, *COLOURS, *SHAPES, *TABLES, *MOTIONS]
QUESTIONS = 2 * len(PLACES) + 2


@dataclass(frozen=True)
class Example:
    prompt: str
    claims: Claims
    scene: Scene
    motion: str | None
    from_image: bool  # its first frame is given


def _example(rng: Random, *, video: bool, metadata: bool) -> Example:
    motion = rng.choice(MOTIONS) if video else None
    from_image = video and rng.random() < 0.5
    scene = random_scene(rng, 1 if video or rng.random() < 0.45 else 2)
    solid, *others = scene.solids
    if not from_image and not others and (video or solid.shape == "cube"):
        # Poses that differ by a few pixels blend into warts, and frames that each chose their own would flicker.
        solid = replace(solid, y=104, radius=24 if video else solid.radius, turn=solid.turn and TURNS[0])
    if video and not from_image and rng.random() < 0.85:  # most videos cross the table
        solid = replace(solid, x=96 if motion == "left" else 32)
    scene = replace(scene, solids=(solid, *others))
    if rng.random() < 0.1:
        prompt, claims = describe_nothing(rng)
    elif metadata and solid.place in MOTIONS and motion not in (None, solid.place) and rng.random() < 0.3:
        # With no verb that it knows, a video takes the one side that is named for where to go. The sentence
        # about its length tells it from an image, whose solid stands on that side.
        prompt, claims = describe(rng, replace(scene, solids=(replace(solid, x=128 - solid.x),)))
    else:
        prompt, claims = describe(rng, scene, motion, from_image=from_image)
    return Example(add_metadata(rng, prompt, video=video) if metadata else prompt, claims, scene, motion, from_image)


def _answers(claims: Claims) -> list[int]:
    solids = [value for place in PLACES for value in claims.solids.get(place, ("absent", "absent"))]
    return [ANSWERS.index(value) for value in [*solids, claims.table, claims.motion]]


class Student(nn.Module):
    """The transformer and a quiz on what it has read, which teaches it to bind colours to shapes far sooner."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.model = Cosmos3OmniTransformer(**CONFIG, vocab_size=len(tokenizer))
        self.quiz = nn.Linear(self.model.config.hidden_size, QUESTIONS * len(ANSWERS))
        nn.init.normal_(self.model.embed_tokens.weight, std=0.5)
        nn.init.zeros_(self.model.lm_head.weight)

    def read(self, examples: list[Example], depth: int) -> tuple[Prefix, Tensor]:
        """The text's K/V and the quiz's loss."""
        ids, lengths = tokenize(self.tokenizer, [example.prompt for example in examples])
        states = read_text(self.model, ids, depth)
        last = states[READING_DEPTH - 1][0][torch.arange(len(ids)), lengths - 1]
        guesses = self.quiz(F.rms_norm(last, last.shape[-1:])).view(-1, len(ANSWERS)).float()
        answers = torch.tensor([_answers(example.claims) for example in examples])
        text = Prefix([(k, v) for _, k, v in states], lengths, ids.shape[1])
        return text, F.cross_entropy(guesses, answers.flatten())

    def reading_losses(self, rng: Random, progress: float) -> dict[str, Tensor]:
        metadata = rng.random() < 0.15
        examples = [_example(rng, video=rng.random() < 0.2, metadata=metadata) for _ in range(48)]
        with fast_precision():
            return {"quiz": self.read(examples, READING_DEPTH)[1]}

    def drawing_losses(self, rng: Random, progress: float, patches_of: Callable[[Scene], Tensor]) -> dict[str, Tensor]:
        # Videos come in once images have taken shape, often as three of their frames, which costs far less.
        video = progress > 0.15 and rng.random() < (0.3 if progress <= 0.5 else 0.7)
        count = 1 if not video else VIDEO_FRAMES if rng.random() < 0.5 * progress else 3
        size, draws = {1: (16, DRAWS), 3: (10, 1), VIDEO_FRAMES: (3, 1)}[count]
        metadata = rng.random() < (0.85 if video else 0.15)
        examples = [_example(rng, video=video, metadata=metadata) for _ in range(size)]
        frames = [_pick_frames(rng, example, count) for example in examples]
        scenes = [[moved(e.scene, e.motion, n) for n in picked] for e, picked in zip(examples, frames, strict=True)]

        def repeat(x: Tensor) -> Tensor:
            return x.repeat_interleave(draws, 0)

        clean = repeat(torch.stack([torch.stack([patches_of(scene) for scene in frames]) for frames in scenes]))
        noisy = repeat(torch.tensor([[n > 0 or not example.from_image for n in range(count)] for example in examples]))
        sigmas = torch.sigmoid((2.0 if video else 1.3) + 1.6 * torch.randn(len(clean)))
        velocity = torch.randn_like(clean) - clean
        patches = clean + (sigmas[:, None] * noisy)[..., None, None] * velocity
        with fast_precision():
            text, quiz = self.read(examples, len(self.model.layers))
            inputs = Frames(patches, CELLS.expand(*noisy.shape, -1, -1), repeat(torch.tensor(frames)))
            guess, _ = predict_velocity(self.model, text.repeat(draws), inputs, 1000 * sigmas, noisy)
        return {"videos" if video else "images": F.mse_loss(guess[noisy], velocity[noisy]), "quiz": 0.2 * quiz}


def _pick_frames(rng: Random, example: Example, count: int) -> list[int]:
    if example.motion is None or example.from_image:
        return [0, *sorted(rng.sample(range(1, VIDEO_FRAMES), count - 1))]
    return sorted(rng.sample(range(VIDEO_FRAMES), count))


def train_transformer(work: Path, vae: AutoencoderKLWan, tokenizer: PreTrainedTokenizerFast) -> Cosmos3OmniTransformer:
    torch.manual_seed(0)
    student = Student(tokenizer)

    @cache
    def patches_of(scene: Scene) -> Tensor:
        return patchify(encode(vae, [scene]))[0]

    def drawing_losses(rng: Random, progress: float) -> dict[str, Tensor]:
        return student.drawing_losses(rng, progress, patches_of)

    def late_losses(rng: Random, progress: float) -> dict[str, Tensor]:
        return student.drawing_losses(rng, 1.0, patches_of)

    def mixed_losses(rng: Random, progress: float) -> dict[str, Tensor]:
        return student.drawing_losses(rng, rng.choice((0.5, 1.0)), patches_of)

    matrices = [weight for weight in student.model.layers.parameters() if weight.ndim == 2]
    for name, losses, steps, lr in [
        ("reading", student.reading_losses, READING_STEPS, 2e-3),
        ("drawing", drawing_losses, DRAWING_STEPS, 2e-3),
        ("moving", late_losses, 1500, 1.2e-3),
        ("polishing", late_losses, 700, 8e-4),
        ("settling", mixed_losses, 320, 6e-4),
    ]:
        fit(student, losses, matrices=matrices, steps=steps, lr=lr, checkpoint=work / f"{name}.pt")
    return student.model.eval()
