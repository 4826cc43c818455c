"""Refuses by name the community's quantizations other than ConvRot. They keep the config, so only their files tell."""

from pathlib import Path
from typing import NoReturn

from omni_models.loading.files import WEIGHTS, CheckpointError, WeightFiles

# The patterns are relative to the transformer's folder.
NVFP4_MARK = "nvfp4_blockwise*.json"
_FORMAT_OF_FILE = {NVFP4_MARK: "blockwise NVFP4", "*.gguf": "GGUF"}
_FORMAT_OF_TENSOR = {  # by the end of a key
    ".weight_global_scale": "blockwise NVFP4",
    ".weight_scale_2": "NVFP4",
    ".weight_quantizer._scale": "blockwise FP8",
    ".weight_scale_inv": "blockwise FP8",
    ".scale_weight": "ComfyUI's scaled FP8",
    ".qweight": "GPTQ or AWQ",
    ".absmax": "bitsandbytes' format",
    ".biases": "MLX's format",
}
_NVIDIA_FP8_TENSOR = ".weight_quantizer._scale"


def refuse_by_files(folder: Path) -> None:
    """For a transformer whose weights are not under the published name."""
    if any(folder.glob(f"{WEIGHTS}*.safetensors*")):
        return
    for pattern, name in _FORMAT_OF_FILE.items():
        if any(folder.glob(pattern)):
            _refuse(folder, name)
    for path in sorted(folder.glob("[!.]*.safetensors")):
        refuse_by_tensors(WeightFiles(folder, path.stem), is_nvidia_fp8=False)


def refuse_by_tensors(files: WeightFiles, *, is_nvidia_fp8: bool) -> None:
    for ending, name in _FORMAT_OF_TENSOR.items():
        is_calibration_data = is_nvidia_fp8 and ending == _NVIDIA_FP8_TENSOR
        if not is_calibration_data and any(key.endswith(ending) for key in files.shapes):
            _refuse(files.folder, name)


def _refuse(folder: Path, name: str) -> NoReturn:
    raise CheckpointError(
        f"The weights in {folder} are quantized in {name}, which omni-pipelines does not read. Load NVIDIA's FP8 "
        "checkpoint, a ConvRot one, or the original one with `quantize`."
    )
