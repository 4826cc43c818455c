"""The package's exports."""

import subprocess
import sys

import omni_pipelines


def test_importing_prints_nothing():
    program = "from omni_pipelines import Cosmos3ImagePipeline"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""


def test_every_public_name_resolves():
    assert [getattr(omni_pipelines, name).__name__ for name in omni_pipelines.__all__] == omni_pipelines.__all__
