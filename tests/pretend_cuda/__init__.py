"""Two pretend GPUs for a machine that has none. `install` cannot be undone, so it needs a process of its own.

Tensors are ordinary ones whose device is cuda:N and whose memory is the host's. Every operator gets a CUDA kernel that
runs the CPU's, and Triton's kernels run in its interpreter. So views, parameters, hooks and threads behave as on a GPU.

It refuses a mix of devices, a race between streams, a host wait during a graph's capture and an allocation past the
memory limit, and it counts launches and host waits. It cannot show speed, compiled Triton, inductor, cuDNN or NCCL.
"""

import os
import sys


def install():
    """Needs Linux and g++. Call it before Triton is imported."""
    assert "triton" not in sys.modules, "Triton chooses its interpreter when it is imported."
    os.environ["TRITON_INTERPRET"] = "1"

    # These look for CUDA's own files if they see a GPU while they are imported.
    import diffusers.hooks
    import diffusers.pipelines.cosmos.pipeline_cosmos3_omni  # noqa: F401

    from omni_kernels import TRITON_OPS
    from tests.pretend_cuda import interpreter, operators, runtime

    runtime.install()
    interpreter.install()
    operators.install()
    for op in TRITON_OPS:
        op.triton_device_type = "cuda"
