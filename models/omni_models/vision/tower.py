"""transformers' vision towers behind one interface: frames in, rows for the decoder out."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, Self

import torch
from torch import Tensor, nn

from omni_kernels.precision import is_emulated
from omni_kernels.transfer import send
from omni_models.loading.files import WeightFiles, check_weights
from omni_models.vision.preprocessing import ImageProcessing
from omni_models.vision.spec import EDGE, VisionSpec

_CLASSES = {  # of the config and of the tower
    "qwen2_vl": ("Qwen2VLVisionConfig", "Qwen2VisionTransformerPretrainedModel"),
    "qwen2_5_vl": ("Qwen2_5_VLVisionConfig", "Qwen2_5_VisionTransformerPretrainedModel"),
    "qwen3_vl": ("Qwen3VLVisionConfig", "Qwen3VLVisionModel"),
    "qwen3_5": ("Qwen3_5VisionConfig", "Qwen3_5VisionModel"),
    "cosmos3_edge": ("Cosmos3EdgeVisionConfig", "Cosmos3EdgeVisionModel"),
}
_MOST_PATCHES = 16_384  # in one call of the tower, unless a single frame has more


class VisionTower(nn.Module):
    """Takes a checkpoint's root `config.json`. Its parts have their published names."""

    def __init__(self, spec: VisionSpec, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.spec = spec
        name = spec.family.name
        modeling = import_module(f"transformers.models.{name}.modeling_{name}")
        config_class, tower_class = (getattr(modeling, kind) for kind in _CLASSES[name])
        fields = {key: value for key, value in config["vision_config"].items() if key != "model_type"}
        self.visual = tower_class(config_class(**fields, attn_implementation="sdpa"))
        self.projector = None
        if spec.family == EDGE:
            parts = {key: config[key] for key in ("text_config", "projector_hidden_size") if key in config}
            self.projector = modeling.Cosmos3EdgePatchMerger(modeling.Cosmos3EdgeConfig(vision_config=fields, **parts))

    def load_weights(self, files: WeightFiles, device: torch.device, dtype: torch.dtype) -> Self:
        """Fills a tower that is on the meta device. The files may hold the language model too."""
        found = stored_names(files.shapes)
        shapes = {name: files.shapes[key] for name, key in found.items()}
        check_weights(files.folder, shapes, {name: weight.shape for name, weight in self.named_parameters()})
        dtype = torch.float32 if is_emulated(dtype, device) else dtype
        tensors = files.read(found.values())  # They are copied out of the memory map, since the file may change.
        self.load_state_dict(
            {name: tensors[key].to(device, dtype, copy=True) for name, key in found.items()}, assign=True
        )
        for module in self.visual.modules():
            if any(buffer.is_meta for buffer in module.buffers(recurse=False)):  # RoPE's frequencies are not stored.
                self.visual._init_weights(module.to_empty(device=device, recurse=False))
        return self.requires_grad_(False).eval()

    def forward(self, frames: Tensor, processing: ImageProcessing) -> Tensor:
        """From uint8 [frames, 3, height, width] to [levels, tokens, width].

        The first level replaces the tokens' embeddings, and level i + 1 is added after the decoder's layer i.
        """
        spec = self.spec
        groups = frames.unflatten(0, (-1, spec.temporal_patch_size))
        rows, columns = (side // spec.patch_size for side in frames.shape[2:])
        # Attention stays within a group of frames, so a long video can go through in parts.
        parts = groups.split(max(1, _MOST_PATCHES // (rows * columns)))
        return torch.cat([self._encode(part, processing, rows, columns) for part in parts], 1)

    def _encode(self, groups: Tensor, processing: ImageProcessing, rows: int, columns: int) -> Tensor:
        weight = next(self.parameters())
        pixels = normalized(send(groups.contiguous(), weight.device), processing)
        patches = patches_of(pixels, self.spec).to(weight.dtype)
        grid = send(torch.tensor([[len(groups), rows, columns]]), weight.device)
        output = self.visual(patches, grid_thw=grid)
        if self.projector is not None:
            return self.projector(output.last_hidden_state)[None]
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())])


def normalized(frames: Tensor, processing: ImageProcessing) -> Tensor:
    """From uint8 [..., 3, height, width] to float32."""
    pixels = frames / (1 / processing.rescale_factor) if processing.do_rescale else frames.float()
    if not processing.do_normalize:
        return pixels
    mean, deviation = send(torch.tensor([processing.image_mean, processing.image_std]), frames.device)[..., None, None]
    return (pixels - mean) / deviation


def patches_of(pixels: Tensor, spec: VisionSpec) -> Tensor:
    """From [groups, frames, 3, height, width] to [patches, values]. A token's patches lie together."""
    token = (-1, spec.spatial_merge_size, spec.patch_size)
    # [group, frame, channel, token row, patch row, y, token column, patch column, x]
    cut = pixels.unflatten(4, token).unflatten(3, token)
    within_patch = (1, 5, 8, 2) if spec.family.channels_last else (2, 1, 5, 8)
    return cut.permute(0, 3, 6, 4, 7, *within_patch).flatten(5).flatten(0, 4)


def stored_names(keys: Mapping[str, object]) -> dict[str, str]:
    """The key of each of the tower's weights. Nano's file holds the tower alone, and gives it no prefix."""
    names = {key.removeprefix("model."): key for key in keys}
    if not any(name.startswith("visual.") for name in names):
        return {f"visual.{name}": key for name, key in names.items()}
    return {name: key for name, key in names.items() if name.startswith(("visual.", "projector."))}
