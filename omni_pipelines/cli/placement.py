"""The flags that say where a model runs."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(kw_only=True)
class Placement:
    device: str | None = None
    """Such as cpu, cuda or cuda:1. A GPU if there is one."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The checkpoint's own if left out."""

    def load_options(self) -> dict[str, Any]:
        import torch

        return {"device_map": pick_device(self.device), "torch_dtype": self.dtype and getattr(torch, self.dtype)}


def pick_device(name: str | None) -> str:
    import torch

    if name is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name} cannot be used here: {str(error).splitlines()[0]}") from None
    return name
