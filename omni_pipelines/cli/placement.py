"""The flags that say which model runs, and where."""

import sys
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro

from omni_pipelines.modes import ABOUT_MINI


@dataclass(kw_only=True)
class Placement:
    device: str | None = None
    """Such as cpu, cuda or cuda:1. A GPU if there is one."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The checkpoint's own if left out."""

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

    def model_name(self, otherwise: str | None = None) -> str:
        if (name := self.model or otherwise or "mini") == "mini":
            print(ABOUT_MINI, "For anything else, use --model nvidia/Cosmos3-Nano.", file=sys.stderr)
        return name

    def given_options(self) -> dict[str, Any]:
        return super().given_options() | ({} if self.safety_checker else {"safety_checker": None})


def pick_device(name: str | None) -> str:
    import torch

    if name is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name} cannot be used here: {str(error).splitlines()[0]}") from None
    return name
