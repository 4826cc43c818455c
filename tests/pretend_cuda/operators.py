"""A CUDA kernel for every operator of torch's, and a launcher for Triton's kernels."""

import threading
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from tests.pretend_cuda import traces
from tests.pretend_cuda.memory import CPU, is_pinned, on_device, on_host
from tests.pretend_cuda.streams import host_waits, launch

aten = torch.ops.aten
_BACKENDS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_COPIES = {"_to_copy", "copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2", "bincount"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_STAGED_BYTES = 64 * 1024  # CUDA copies this much pageable memory without waiting for the stream.
_libraries = []  # A library's kernels go when it does.
_interpreting = threading.Lock()  # Triton's interpreter keeps its state in globals.


def install():
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings(action="ignore"):  # A CUDA build of torch warns that its own kernels are replaced.
        for op, kernel in _kernels().items():
            library.impl(op, kernel, "CUDA")
    InterpretedFunction.run = _run_triton


def _kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    kernels = {}
    for name in torch._C._dispatch_get_all_op_names():
        if not (name.startswith("aten::") and any(has_kernel(name, backend) for backend in _BACKENDS)):
            continue
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        if not (op.is_view or torch.Tag.inplace_view in op.tags or packet in _UNDECLARED_VIEWS):
            kernels[op] = partial(_run, packet, op, op)
        elif has_kernel(name, "CPU"):  # These only change sizes and strides, so the CPU's code serves as it is.
            kernels[op] = partial(op.redispatch, cpu)
    fused = {
        aten.scaled_dot_product_attention.default: aten.scaled_dot_product_attention.default,
        aten.rms_norm.default: aten.rms_norm.default,
        aten._scaled_dot_product_flash_attention.default: _flash_attention,
        aten._scaled_dot_product_cudnn_attention.default: _cudnn_attention,
        aten._scaled_mm.default: _scaled_mm,
    }
    return kernels | {op: partial(_run, op.overloadpacket.__name__, op, body) for op, body in fused.items()}


def _flash_attention(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    if q.dtype == torch.float32 or any(x.stride(-1) != 1 for x in (q, k, v)):
        raise RuntimeError("Fused attention takes half precision, with a contiguous last dimension.")
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, dropout_p, is_causal, scale=scale)
    return out, lse.contiguous(), None, None, q.shape[2], k.shape[2], None, None, None


def _cudnn_attention(q, k, v, bias, compute_log_sumexp, *options, **keywords):
    assert bias is None and compute_log_sumexp
    out, lse, *rest = _flash_attention(q, k, v, *options, **keywords)
    return out, lse[..., None], *rest


def _scaled_mm(x, y, x_scale, y_scale, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    """With CUDA's conditions. The CPU's own checks few of them, and in torch 2.11 takes no scale for each row."""
    is_by_tensor = x_scale.numel() == y_scale.numel() == 1
    is_by_row = (x_scale.shape, y_scale.shape) == ((len(x), 1), (1, y.shape[1])) and out_dtype == torch.bfloat16
    if not (is_by_tensor or is_by_row) or not x_scale.dtype == y_scale.dtype == torch.float32:
        raise RuntimeError("An FP8 matmul takes float32 scales: one for each tensor, or for each row in bfloat16.")
    if x.stride(1) != 1 or y.stride(0) != 1 or y.shape[0] % 16 or y.shape[1] % 16:
        raise RuntimeError("An FP8 matmul takes a row-major and a column-major matrix, in multiples of 16.")
    out = x.float() @ y.float() * x_scale * y_scale
    return (out if bias is None else out + bias).to(out_dtype)


def _run(name, op, body, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    target = _target(name, tensors, kwargs.get("device"))
    _check_devices_and_waits(name, args, kwargs, tensors, target)

    host_args, host_kwargs = _on_host((args, kwargs))
    if kwargs.get("device") is not None and target.type == "cuda":
        host_kwargs["device"] = CPU
    host_result = body(*host_args, **host_kwargs)

    written = _written(op, args, kwargs)
    if written:
        result = _resized(written, host_result) if op._schema.returns else None
    elif target.type == "cuda":
        result = tree_map_only(torch.Tensor, lambda x: on_device(x, target.index), host_result)
    else:
        result = host_result

    def again():
        repeated = body(*host_args, **host_kwargs)
        for old, new in zip(tree_leaves(host_result), tree_leaves(repeated), strict=True):
            if isinstance(old, torch.Tensor) and old is not new:
                old.copy_(new)

    if name not in _ALLOCATIONS:
        launch(name, again, _on_gpus(tensors), _on_gpus(tree_leaves((written, result))))
    return result


def _target(name, tensors, asked):
    if asked is None:
        return tensors[0].device if name in _COPIES else _on_gpus(tensors)[0].device
    if asked.type == "cuda" and asked.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return asked


def _check_devices_and_waits(name, args, kwargs, tensors, target):
    on_cpu = [x for x in tensors if x.is_cpu and x.ndim]  # A CPU tensor without dimensions counts as a number.
    if name in _COPIES:
        source = args[0] if name == "_to_copy" else args[1]
        _check_copy(source, target, non_blocking=kwargs.get("non_blocking") or args[2:] == (True,))
    elif name in _INDEXING and args[0].is_cuda and all(any(x is index for index in args[1]) for x in on_cpu):
        if on_cpu or any(index is not None and index.dtype == torch.bool for index in args[1]):
            host_waits("indexing by a mask or from the host")
    elif len({x.device for x in _on_gpus(tensors)}) > 1 or (on_cpu and kwargs.get("device") is None):
        devices = [str(x.device) for x in tensors]
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {devices}.")
    elif name in _READS:
        host_waits(name)


def _check_copy(source, target, *, non_blocking):
    if not isinstance(source, torch.Tensor):
        return
    if source.is_cuda and target.type == "cpu":
        host_waits("a copy to the host")
    elif source.is_cpu and not (non_blocking and (source.nbytes <= _STAGED_BYTES or is_pinned(source))):
        host_waits("a copy from the host")


def _written(op, args, kwargs):
    if not op._schema.is_mutable:
        return []
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return [given[x.name] for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]


def _resized(written, host_result):
    """An empty `out=` tensor takes the memory that the CPU's kernel allocated for it."""
    for tensor, host in zip(written, tree_leaves(host_result), strict=True):
        if tensor.shape != host.shape:
            tensor.set_(on_device(host, tensor.device.index))
    return written[0] if len(written) == 1 else tuple(written)


def _on_gpus(values):
    return [x for x in values if isinstance(x, torch.Tensor) and x.is_cuda]


def _on_host(tree):
    return tree_map_only(torch.Tensor, lambda x: on_host(x) if x.is_cuda else x, tree)


def _run_triton(kernel, *args, **options):
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    current = torch.device("cuda", torch.cuda.current_device())
    if any(x.device != current for x in tensors):
        raise ValueError(f"{kernel.fn.__name__} runs on {current}, but got {[str(x.device) for x in tensors]}.")
    host_args = _on_host(args)

    def run():
        with _interpreting:
            traces.run(kernel, *host_args, **options)

    run()
    launch(kernel.fn.__name__, run, tensors, [])


@contextmanager
def counting_only():
    """Triton's kernels are launched but neither run nor checked, so sizes too large to interpret can be counted."""
    with (
        mock.patch.object(traces, "run", lambda *_, **__: None),
        mock.patch("omni_kernels.dispatch.Op.is_trusted", lambda *_: True),
        mock.patch.multiple("omni_models.runtime.graphs", is_finite=lambda _: True, require_close=lambda *_: None),
    ):
        yield
