"""`omni comfyui`: installs the node pack."""

from dataclasses import dataclass
from pathlib import Path

import tyro


@dataclass
class Comfyui:
    """Add the Cosmos3 nodes and two example workflows to ComfyUI.

    Run it in ComfyUI's own Python environment, and then restart ComfyUI.
    """

    GROUPS = {"ComfyUI": "folder"}
    EXAMPLES = ("omni comfyui path/to/ComfyUI",)

    folder: tyro.conf.Positional[Path]
    """ComfyUI's folder, which holds custom_nodes."""

    def run(self) -> int:
        from omni_pipelines.apps.comfyui.install import install

        pack = install(self.folder.expanduser())
        print(f"Installed in {pack}. Restart ComfyUI, and find the examples under Templates > {pack.name}.")
        return 0
