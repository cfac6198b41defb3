"""What our tests add to `fusion_passes.testing`."""

import torch

from fusion_passes.testing import RecordingBackend, assert_same_results

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
POINTWISE = ["all", "-fused_linear"]


def randn(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def parameter(x):
    return torch.nn.Parameter(x, requires_grad=False)


def indices(values, dtype=torch.int64):
    return torch.tensor(values, device=DEVICE, dtype=dtype)


def check(function, *inputs, passes=POINTWISE, dynamic=False, backend=None):
    backend = backend or RecordingBackend(passes)
    return assert_same_results(function, *inputs, backend=backend, dynamic=dynamic)
