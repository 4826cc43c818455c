"""The values of `quantize`."""

from typing import Literal

Quantize = Literal["int8", "fp8", "int8-dynamic", "fp8-dynamic"]
