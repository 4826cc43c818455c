"""Which 8-bit formats the GPU at hand has."""

import pytest
import torch

import omni_kernels as kernels

needs_fp8 = pytest.mark.skipif(not kernels.has_fp8_matmul(torch.device("cuda")), reason="This GPU has no FP8.")
DYNAMIC_KINDS = ["int8-dynamic", pytest.param("fp8-dynamic", marks=needs_fp8)]
