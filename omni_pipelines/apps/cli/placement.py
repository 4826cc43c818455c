"""The flags that say which model runs, and where."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro

import omni_pipelines
from omni_pipelines.apps.pipelines import ABOUT_MINI, ABOUT_MINI_WORLD
from omni_pipelines.dialects.cells import weighted_source
from omni_pipelines.spec.limits import parse_bytes
from omni_pipelines.spec.quantization import Quantize

LOADING_GROUPS = {
    "Model": "model revision device dtype lora safety_checker",
    "Memory and speed": "memory low_memory quantize compile cuda_graphs attention_backend",
}


@dataclass(kw_only=True)
class Placement:
    device: str | None = None
    """The device to run on, such as cpu, cuda, cuda:1 or mps. Default: a GPU if there is one."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The weights' dtype. Default: the checkpoint's own, or bfloat16 if float32 would not fit."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub, such as fp8."""

    def given_options(self) -> dict[str, Any]:
        """The `from_pretrained` options that the user gave, which hold on any machine."""
        import torch

        dtype = getattr(torch, self.dtype) if self.dtype else None
        options = {"device_map": self.device, "torch_dtype": dtype, "revision": self.revision}
        return {name: value for name, value in options.items() if value is not None}

    def load_options(self) -> dict[str, Any]:
        """`given_options`, with the device chosen for this machine."""
        return self.given_options() | {"device_map": pick_device(self.device)}

    def llm_options(self) -> dict[str, Any]:
        import torch

        options = self.load_options() | {"enable_tokenization_cache": True}
        if options["device_map"] == "cpu":
            options.setdefault("torch_dtype", torch.float32)  # Many CPUs only emulate bfloat16.
        return options


@dataclass(kw_only=True)
class MemoryFlags(Placement):
    memory: Annotated[str | None, tyro.conf.arg(metavar="SIZE")] = None
    """Use at most this much of the device's memory, such as 12GiB, and stream the weights that do not fit.
    Default: all that is free."""

    def auto_options(self, device: str | None) -> dict[str, Any]:
        """`given_options` for `device_map="auto"`. Without a device, the machine that loads the model chooses one."""
        cap = memory_cap(self.memory)
        if device is None and cap is not None:
            raise ValueError("--memory needs --device here, since the workers' devices are not known.")
        limit = {"max_memory": {device: cap}} if device else {}
        return self.given_options() | {"device_map": "auto"} | limit

    def fitted_options(
        self, model: str, calls: Iterable[tuple[str, dict[str, Any]]], *, strict: bool = False
    ) -> dict[str, Any]:
        """`auto_options` for this machine, with the unset options chosen so that the largest call fits.

        Args:
            calls: Each is a mode and its arguments.
            strict: Raise a faulty call's error here. Otherwise that call is passed over, and fails when it runs.
        """
        from omni_pipelines.apps.cli.fitting import fitted

        return fitted(model, calls, self.auto_options(pick_device(self.device)), strict=strict)


@dataclass(kw_only=True)
class LoadingFlags(MemoryFlags):
    model: Annotated[str | None, tyro.conf.arg(aliases=["-m"])] = None
    """The model, as a Hub id such as nvidia/Cosmos3-Edge or a folder. Default: mini, a built-in miniature that draws
    only coloured solids on a table."""
    safety_checker: bool = True
    """Use NVIDIA's guardrail if the checkpoint asks for it."""

    low_memory: bool = False
    """Stream the text model's weights from disk, which halves the memory. This happens anyway if they do not fit."""
    quantize: Quantize | None = None
    """Store the weights in 8 bits, which changes results a little. The dynamic kinds also run the matmuls in 8 bits."""
    lora: Annotated[tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="SOURCE[=WEIGHT]")] = ()
    """Apply the LoRA in this file, folder or Hub repository, as in style.safetensors=0.8."""
    compile: bool = False
    """Compile the denoising step, and on a GPU replay it as a CUDA graph. It pays off over many images."""
    cuda_graphs: bool = False
    """Replay the denoising step and the upsampler as CUDA graphs, without compiling. Images and short videos gain."""
    attention_backend: str | None = None
    """The attention backend, by its name in diffusers, such as flash or sage. Default: the fastest exact one."""

    def model_name(self) -> str:
        name = self.model or "mini"
        if name == "mini":
            print(ABOUT_MINI, "For anything else, use --model nvidia/Cosmos3-Nano.", file=sys.stderr)
        elif name == "mini-world":
            print(ABOUT_MINI_WORLD, file=sys.stderr)
        return name

    def given_options(self) -> dict[str, Any]:
        adapters = dict(map(weighted_source, self.lora))
        if len(adapters) < len(self.lora):
            raise ValueError("--lora names an adapter twice.")
        own = {
            "low_memory": self.low_memory,
            "quantize": self.quantize,
            "lora": adapters,
            "compile": self.compile,
            "cuda_graphs": self.cuda_graphs,
            "attention_backend": self.attention_backend,
        }
        options = super().given_options() | {name: value for name, value in own.items() if value}
        if not self.safety_checker:
            options["safety_checker"] = None
        return options


def memory_cap(size: str | None) -> int | None:
    try:
        return None if size is None else parse_bytes(size)
    except ValueError:
        raise ValueError(f"--memory should be a size with a unit, such as 12GiB or 500MB (got {size!r}).") from None


def pick_device(name: str | None, flag: str = "--device") -> str:
    import torch

    if name is None:
        return omni_pipelines.best_device().type
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause, *_ = re.split(r"\n|(?<=\.) ", str(error))  # torch goes on for a page after its first sentence.
        raise ValueError(f"{flag} {name} cannot be used here: {cause}") from None
    return name
