"""Builds the native CPU kernels into the wheel, or into the checkout for an editable install."""

import runpy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(Path(self.root, "kernels/omni_kernels/cpu/build.py")))["build"]
        if version == "editable":
            failure = build()
        else:
            self.staging = TemporaryDirectory()  # It lives until the wheel is written.
            folder = Path(self.staging.name)
            failure = build(folder)
            build_data["force_include"][str(folder)] = "omni_kernels/cpu/lib"
            if any(folder.glob("*.so")):  # They link to neither Python nor torch, so any version of those will do.
                build_data.update(pure_python=False, tag="py3-none-linux_x86_64")
        if failure:
            self.app.display_warning(f"Not all of the native CPU kernels were built: {failure}.")
