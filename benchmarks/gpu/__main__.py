import sys

import tyro

from benchmarks.gpu.runner import run

sys.exit(tyro.cli(run))
