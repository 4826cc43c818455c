"""The flags that say which model runs, and where."""

import sys
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any, Literal

import tyro

from omni_pipelines.modes import ABOUT_MINI


@dataclass(kw_only=True)
class Placement:
    device: str | None = None
    """Such as cpu, cuda or cuda:1. A GPU if there is one."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The checkpoint's own if left out, or bfloat16 where float32 would not fit."""

    def given_options(self) -> dict[str, Any]:
        """For `from_pretrained` on any machine."""
        import torch

        options = {"device_map": self.device, "torch_dtype": self.dtype and getattr(torch, self.dtype)}
        return {name: value for name, value in options.items() if value is not None}

    def load_options(self) -> dict[str, Any]:
        """For `from_pretrained` on this one."""
        return self.given_options() | {"device_map": pick_device(self.device)}


@dataclass(kw_only=True)
class Loading(Placement):
    model: Annotated[str | None, tyro.conf.arg(aliases=["-m"])] = None
    """A Hub id, a folder, or mini (the default): a miniature that knows only coloured solids on a table."""
    safety_checker: bool = True
    """Use NVIDIA's guardrail if the checkpoint asks for it."""

    low_memory: bool = False
    """Stream the text tower, for half the memory. It comes on by itself where the model would not fit otherwise."""
    quantize: Literal["int8", "fp8"] | None = None
    """Store the weights in 8 bits, which changes the picture a little."""
    lora: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """An adapter's file, folder or Hub id, perhaps with its weight, as in style.safetensors=0.8. May be repeated."""
    compile: bool = False
    """Compile the step, and on a GPU replay it as a graph. It pays over many pictures."""
    cuda_graphs: bool = False
    """On a GPU, replay the step and the upsampler as graphs, without compiling. Pictures and short clips gain."""
    attention_backend: str | None = None
    """One of diffusers' names, such as flash or sage. The fastest exact backend if left out."""

    def model_name(self, otherwise: str | None = None) -> str:
        if (name := self.model or otherwise or "mini") == "mini":
            print(ABOUT_MINI, "For anything else, use --model nvidia/Cosmos3-Nano.", file=sys.stderr)
        return name

    def given_options(self) -> dict[str, Any]:
        own = {
            "low_memory": self.low_memory,
            "quantize": self.quantize,
            "lora": dict(map(_adapter, self.lora)),
            "compile": self.compile,
            "cuda_graphs": self.cuda_graphs,
            "attention_backend": self.attention_backend,
        }
        options = super().given_options() | {name: value for name, value in own.items() if value}
        return options | ({} if self.safety_checker else {"safety_checker": None})

    def fitted_options(self, model: str, mode: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """`load_options`, with what was left open chosen so that the job fits: first streaming, then bfloat16."""
        import torch

        from omni_models.memory import free_bytes
        from omni_pipelines.cosmos3.inputs.tiers import warn_if_too_large
        from omni_pipelines.cosmos3.loading.footprint import Estimator, gib

        options, estimate = self.load_options(), Estimator.of(model)
        device, shape = torch.device(options["device_map"]), estimate.shape(mode, arguments)
        own, free = options.get("torch_dtype", estimate.dtype), free_bytes(device)
        warn_if_too_large("edge" if estimate.model.spec.is_edge else "base", shape[1], shape[0], shape[2])

        samples = arguments.get("num_images_per_prompt") or arguments.get("num_videos_per_prompt") or 1
        job = {"dtype": own, "quantize": self.quantize, "samples": samples, "tiled": True}
        job["reasoner"] = arguments.get("upsample") is True

        def need(**changes: Any) -> int:
            return estimate(shape, **job | changes).total

        dtypes = (own, torch.bfloat16) if self.dtype is None and own == torch.float32 else (own,)
        for dtype, low_memory in product(dtypes, (True,) if self.low_memory else (False, True)):
            if (needed := need(dtype=dtype, low_memory=low_memory)) <= free:
                how = f"on {device} in {str(dtype).removeprefix('torch.')}{', streaming the text tower' * low_memory}"
                print(f"omni: running {how}: about {gib(needed)} of {gib(free)} free", file=sys.stderr)
                return options | {"low_memory": low_memory} | ({} if dtype == own else {"torch_dtype": dtype})
        lean = {"low_memory": True, "dtype": torch.bfloat16}
        ways = {"--dtype bfloat16": need(**lean)}
        if not estimate.model.spec.quantization_config:
            ways["--low-memory --quantize int8"] = need(**lean, quantize="int8")
        fitting = [f"{flags} ({gib(size)})" for flags, size in ways.items() if size <= free][:1]
        if device.type != "cpu" and need(**lean) <= free_bytes(torch.device("cpu")):
            fitting += ["--device cpu", "enable_group_offload in Python"]
        advice = f"This would do: {', or '.join(fitting)}." if fitting else "Try a smaller size, or Cosmos3-Edge."
        raise MemoryError(f"{model} needs about {gib(needed)} on {device}, where {gib(free)} is free. {advice}")


def _adapter(text: str) -> tuple[str, float]:
    name, _, weight = text.rpartition("=")
    try:
        return (name, float(weight)) if name else (text, 1.0)
    except ValueError:
        return text, 1.0


def pick_device(name: str | None) -> str:
    import torch

    if name is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name} cannot be used here: {str(error).splitlines()[0]}") from None
    return name
