import omni_kernels as kernels


def use_torch_versions(monkeypatch):
    """As on a CPU without the native kernels."""
    for op in kernels.NATIVE_OPS:
        monkeypatch.setattr(op, "uses_native", False)
