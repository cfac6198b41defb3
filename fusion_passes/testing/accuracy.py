"""The accuracy rule, for tests, benchmarks and `fusion-passes verify`."""

import torch
from torch import Tensor

ULPS = 2
RATIO = 1.5


def relative_error(value: Tensor, exact: Tensor) -> float:
    pieces = zip(value.flatten().split(2**24), exact.flatten().split(2**24), strict=True)
    squares = sum(float((a.double() - b).square().sum()) for a, b in pieces)
    size = sum(float(piece.double().square().sum()) for piece in exact.flatten().split(2**24))
    return (squares / max(size, 1e-300)) ** 0.5


def allowed_error(unfused_error: float, dtype: torch.dtype) -> float:
    return max(RATIO * unfused_error, ULPS * torch.finfo(dtype).eps)


def assert_accurate(
    fused: Tensor, unfused: Tensor, exact: Tensor, dtype: torch.dtype | None = None
) -> None:
    """`fused` may be 1.5 times as far from `exact` as `unfused`, or 2 units in the last place."""
    assert (fused.shape, fused.dtype) == (unfused.shape, unfused.dtype), "shape or dtype changed"
    allowed = allowed_error(relative_error(unfused, exact), dtype or fused.dtype)
    error = relative_error(fused, exact)
    assert error <= allowed, f"relative error {error:.3g} is above {allowed:.3g}"
