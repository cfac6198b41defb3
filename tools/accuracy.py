"""The accuracy rule, for tests and benchmarks."""

import torch
from torch import Tensor

ULPS = 2
RATIO = 1.5


def relative_error(value: Tensor, exact: Tensor) -> float:
    exact = exact.double()
    return float((value.double() - exact).norm() / exact.norm().clamp(min=1e-300))


def assert_accurate(
    fused: Tensor, unfused: Tensor, exact: Tensor, dtype: torch.dtype | None = None
) -> None:
    """`fused` may be 1.5 times as far from `exact` as `unfused`, or 2 units in the last place."""
    assert (fused.shape, fused.dtype) == (unfused.shape, unfused.dtype), "shape or dtype changed"
    allowed = max(
        RATIO * relative_error(unfused, exact), ULPS * torch.finfo(dtype or fused.dtype).eps
    )
    error = relative_error(fused, exact)
    assert error <= allowed, f"relative error {error:.3g} is above {allowed:.3g}"
