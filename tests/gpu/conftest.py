import pytest
import torch


@pytest.fixture(autouse=True)
def exact_convolutions():
    """cuDNN rounds float32 to TF32 by default, which is coarser than the tolerances here."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
