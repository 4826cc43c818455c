"""The memory layout that the Triton kernels read."""

from torch import Tensor


def contiguous_tokens(x: Tensor) -> Tensor:
    """Each token's values lie together, with any stride between tokens. A slice of a fused matmul is not copied."""
    expected_stride = 1
    for size, stride in zip(x.shape[:0:-1], x.stride()[:0:-1], strict=True):
        if size > 1 and stride != expected_stride:
            return x.contiguous()
        expected_stride *= size
    return x


def contiguous_heads(x: Tensor) -> Tensor:
    """For [tokens, heads, head_dim]. Only each head's values lie together, as where queries and gates alternate."""
    return x if x.stride(2) == 1 else x.contiguous()
