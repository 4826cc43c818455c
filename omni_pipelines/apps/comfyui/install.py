"""Writes the folder by which ComfyUI finds the nodes. Their code stays in this package, and is upgraded with it."""

from importlib.util import find_spec
from pathlib import Path

from omni_pipelines.media.files import replacing

PACK = "omni-cosmos3"
WORKFLOWS = Path(__file__).with_name("example_workflows")
# Installed packs keep this text, so the names that it imports must stay.
_ENTRY_POINT = """\
# Written by `omni comfyui`. The nodes are in the package omni-pipelines.
from omni_pipelines.apps.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
"""


def install(comfyui: Path) -> Path:
    """Returns the pack's folder. An example workflow that is there already stays, since it may have been edited."""
    if not (comfyui / "custom_nodes").is_dir():
        raise FileNotFoundError(f"{comfyui} is not ComfyUI's folder: it has no custom_nodes.")
    if find_spec("torchsde") is None:  # ComfyUI does not start without it, and little else needs it.
        raise ImportError(
            "This is not the Python that runs ComfyUI (it lacks torchsde), so ComfyUI could not import the nodes. "
            "Install omni-pipelines in ComfyUI's environment, and run this command there."
        )
    pack = comfyui / "custom_nodes" / PACK
    entry_point = pack / "__init__.py"
    if entry_point.exists() and entry_point.read_bytes().splitlines() != _ENTRY_POINT.encode().splitlines():
        raise FileExistsError(f"{entry_point} is not the file that this command writes. Move it away first.")

    files = {pack / WORKFLOWS.name / workflow.name: workflow.read_bytes() for workflow in WORKFLOWS.glob("*.json")}
    files[entry_point] = _ENTRY_POINT.encode()
    (pack / WORKFLOWS.name).mkdir(parents=True, exist_ok=True)
    (comfyui / "models/cosmos3").mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        if not path.exists():
            with replacing(path) as partial:
                partial.write_bytes(content)
    return pack
