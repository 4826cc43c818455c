"""Backward passes on the pretend GPUs. This changes what torch takes for its accelerator, so it is opt-in."""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.pretend_cuda.runtime import load_cpp

# Autograd's engine asks these hooks whether torch was built for CUDA. They have no state, so ours can take their place.
_HOOKS_SOURCE = """
#include <ATen/detail/CUDAHooksInterface.h>
struct Hooks : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};
static auto* hooks = new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
"""
_libraries = []  # A library's kernels go when it does.


def allow_backward_passes():
    """Autograd then runs on the caller's thread, where the pretend streams are."""
    load_cpp(_HOOKS_SOURCE)
    torch.autograd.set_multithreading_enabled(False)
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for op in (torch.ops.aten.scaled_dot_product_attention.default, torch.ops.aten.rms_norm.default):
        library.impl(op, partial(_with_gradients, op), "AutogradCUDA")


def _with_gradients(op, *args, **kwargs):
    """These fused operators have their derivatives from the parts that they run on a CPU."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args, **kwargs)
    assert len({x.device for x in tensors}) == 1, "Expected all tensors to be on the same device."
    host_args, host_kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    return op(*host_args, **host_kwargs).to(tensors[0].device)
