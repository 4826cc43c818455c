"""How a pipeline differs from its checkpoint as that loads by default. Saved files record it, for `--from`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from diffusers import AutoencoderKLWan, SchedulerMixin

from omni_models.cosmos3.transformer import FULL_PRECISION_STEPS, Cosmos3VFMTransformer
from omni_models.loading.quantization import DYNAMIC
from omni_pipelines.media.weights import LoadedWeights

# These change the result, and a saved file can only note that they were not the checkpoint's.
UNRECORDABLE = ("transformer", "vae", "text_tokenizer", "use_native_flow_schedule")


@dataclass(frozen=True)
class AsPublished:
    """What `from_pretrained` found in the checkpoint, and which of its components it was told to replace."""

    scheduler: Mapping[str, Any] | None = None
    dtype: torch.dtype | None = None  # if the checkpoint's defaults name one
    revision: str | None = None
    weights: LoadedWeights | None = None
    replaced: tuple[str, ...] = ()

    def replacing(self, given: Mapping[str, Any]) -> Self:
        names = [name for name in UNRECORDABLE if name in given]
        return replace(self, replaced=tuple(dict.fromkeys([*self.replaced, *names])))


def describe_scheduler(scheduler: SchedulerMixin) -> dict[str, Any]:
    config = {key: value for key, value in json.loads(scheduler.to_json_string()).items() if not key.startswith("_")}
    return {"_class_name": type(scheduler).__name__, **config}


def model_changes(
    published: AsPublished, transformer: Cosmos3VFMTransformer, vae: AutoencoderKLWan, scheduler: SchedulerMixin
) -> dict[str, Any]:
    """Keys of the saved settings, as docs/reference/media.md lists them. Those that do not apply are left out."""
    changes: dict[str, Any] = {
        "adapters": transformer.adapters_in_effect(),
        "quantize": transformer.quantization,
        "revision": published.revision,
        "not_recorded": [*published.replaced, *_switches(transformer, vae)],
    }
    if transformer.quantization in DYNAMIC and transformer.full_precision_steps != FULL_PRECISION_STEPS:
        changes["not_recorded"].append(f"full_precision_steps = {transformer.full_precision_steps}")
    if transformer.dtype != (published.dtype or transformer.stored_dtype or transformer.dtype):
        changes["dtype"] = str(transformer.dtype).removeprefix("torch.")
    if published.scheduler is not None and describe_scheduler(scheduler) != published.scheduler:
        changes["scheduler"] = describe_scheduler(scheduler)
    return {key: value for key, value in changes.items() if value}


def _switches(transformer: Cosmos3VFMTransformer, vae: AutoencoderKLWan) -> list[str]:
    """diffusers' methods that save memory at some cost to the image, if they were called."""
    samples = [*transformer.gen_layers[-1].modules(), vae.post_quant_conv]
    hooks = {name for module in samples for name in getattr(vars(module).get("_diffusers_hook"), "hooks", ())}
    is_on = {"enable_tiling": vae.use_tiling, "enable_layerwise_casting": "layerwise_casting" in hooks}
    return [name for name in is_on if is_on[name]]
