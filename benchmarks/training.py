"""The `train` row: a LoRA step on `caption`'s sample in its second epoch, against diffusers with peft."""

from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor

from benchmarks.captions import caption_of_length
from benchmarks.comparison import compare
from benchmarks.denoising import ROWS
from benchmarks.models import Pair
from omni_pipelines.apps.comparison import TOLERANCES
from omni_pipelines.apps.training.adapter import Adapter
from omni_pipelines.apps.training.data_set import Sample
from omni_pipelines.apps.training.draws import Draw
from omni_pipelines.apps.training.objective import Item, Objective
from omni_pipelines.apps.training.settings import TrainingSettings

_SIGMA = 0.7


def train_row(pair: Pair, repeats: int) -> bool:
    """Both sides have their latents ready, and neither recomputes layers. The peer's token ids are ready too."""
    ours, theirs, settings, row = pair.ours, pair.theirs.transformer, TrainingSettings(), ROWS["caption"]
    ours.sessions.limit(max_bytes=settings.text_cache_bytes)
    adapter, objective = Adapter(ours.transformer, settings), Objective(ours)
    theirs.add_adapter(peft.LoraConfig(target_modules=settings.lora_layers.split(","), r=16, lora_alpha=32))
    peft.set_peft_model_state_dict(theirs, adapter.weights)

    shape = (1, ours.transformer.spec.latent_channel, 1, row.height // 16, row.width // 16)
    latents, noise = torch.randn(2, *shape)
    sample = Sample(Path(), caption_of_length(ours.text_tokenizer, 1550), row.height, row.width, None, None, "")
    item = Item(sample, latents, Draw(_SIGMA, noise, 0, drops_caption=False))
    branch, target = objective._noised(item)
    packed = _packed(branch.text_ids[0], branch.segments[0].latents.to(ours.dtype))

    def their_loss() -> Tensor:
        ((velocity,), _, _) = theirs(**packed, return_dict=False)
        return (velocity.float() - target).square().mean()

    here = _Step(lambda: objective.loss([item]), list(adapter.weights.values()))
    there = _Step(their_loss, [weight for weight in theirs.parameters() if weight.requires_grad])
    here(), there()
    print(result := compare(here, there, 3 * repeats))
    return result.error <= TOLERANCES[ours.dtype]


class _Step:
    def __init__(self, loss: Any, weights: list[Tensor]) -> None:
        self.loss, self.weights = loss, weights
        self.optimizer = torch.optim.AdamW(weights, 5e-4, betas=(0.9, 0.95), eps=1e-6, weight_decay=0)

    @torch.enable_grad()
    def __call__(self) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 0.1)
        self.optimizer.step()
        return loss.detach()


def _packed(ids: Tensor, latents: Tensor) -> dict[str, Any]:
    """The arguments of diffusers' transformer for one noisy image."""
    rows, columns = (side // 2 for side in latents.shape[3:])
    text, media = torch.arange(len(ids)), torch.arange(len(ids), len(ids) + rows * columns)
    grid = torch.cartesian_prod(torch.tensor([len(ids) + 15_000]), torch.arange(rows), torch.arange(columns))
    return {
        "input_ids": ids,
        "text_indexes": text,
        "position_ids": torch.cat([text.expand(3, -1), grid.T], 1),
        "und_len": len(ids),
        "sequence_length": len(ids) + len(media),
        "vision_tokens": [latents],
        "vision_token_shapes": [(1, rows, columns)],
        "vision_sequence_indexes": media,
        "vision_mse_loss_indexes": media,
        "vision_timesteps": torch.full((len(media),), 1000 * _SIGMA),
        "vision_noisy_frame_indexes": [torch.tensor([0])],
    }
