import platform
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from omni_pipelines.cli.placement import pick_device


@dataclass
class Info:
    """Show the device, the versions and which kernels are in use."""

    device: str | None = None
    """Such as cpu, cuda or cuda:1. A GPU if there is one."""

    def run(self) -> int:
        import torch

        from omni_kernels import OPS
        from omni_pipelines import Cosmos3ImagePipeline

        device = torch.device(pick_device(self.device))
        hardware = f"{platform.machine()}, {torch.get_num_threads()} threads"
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            hardware = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}"
        print(f"device: {device} ({hardware})\npython: {platform.python_version()}")
        for package in ("omni-pipelines", "torch", "triton", "diffusers", "transformers"):
            print(f"{package}: {_version(package)}")

        # A Triton kernel is only trusted after its first call, so make one before reporting.
        pipeline = Cosmos3ImagePipeline.from_pretrained("mini", device_map=device)
        pipeline.set_progress_bar_config(disable=True)
        pipeline("", height=16, width=16, num_inference_steps=1, output_type="latent")
        print("kernels:")
        for op in OPS:
            untried = op.backend(device) == "triton" and not op.checked
            print(f"  {op.name}: {op.backend(device)}{' (checked at first use)' * untried}")
        return 0


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
