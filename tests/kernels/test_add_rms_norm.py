import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.norm.add_rms_norm import AddRmsNorm
from tests.harness import randn
from tests.kernels.helpers import DTYPES, check_op, far_apart


def test_the_reference_is_pytorchs_rms_norm():
    x, residual = randn(3, 40, dtype=torch.float64), randn(3, 40, dtype=torch.float64)
    weight, bias = randn(2, 40, dtype=torch.float64)
    out, total = AddRmsNorm.bind(x, residual, weight, 0.1, 1.0, bias).reference()
    torch.testing.assert_close(total, x + residual)
    torch.testing.assert_close(out, F.rms_norm(x + residual, (40,), weight + 1, 0.1) + bias)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1024), (13,), (2, 3, 576), (2, 20000)])
def test_shapes(dtype, shape):
    x, residual = randn(2, *shape, dtype=dtype)
    check_op(AddRmsNorm, x, residual, randn(shape[-1], dtype=dtype))


@pytest.mark.parametrize("rows", [256, 257])
def test_both_sides_of_the_row_threshold(rows):
    check_op(AddRmsNorm, randn(rows, 8), randn(rows, 8), randn(8))


@pytest.mark.parametrize("eps", [1e-5, 1e-6, 3e-7])
def test_epsilon_matters_on_small_inputs(eps):
    check_op(AddRmsNorm, randn(2, 96, scale=1e-4), randn(2, 96, scale=1e-4), None, eps)


def test_offset_bias_and_mixed_dtypes():
    weight, residual = randn(80, dtype=torch.float32), randn(3, 80, dtype=torch.float32)
    out, total = check_op(
        AddRmsNorm, randn(3, 80), residual, weight, weight_offset=1.0, bias=randn(80),
        out_dtype=torch.bfloat16,
    )  # fmt: skip
    assert (out.dtype, total.dtype) == (torch.bfloat16, torch.float32)


def test_strides():
    check_op(AddRmsNorm, randn(3, 2112)[:, :1536], randn(1536, 3).t(), randn(3072)[::2])
    check_op(AddRmsNorm, randn(2, 5, 4, 48)[:, 1:4, :3, 8:], randn(40).expand(2, 3, 3, 40))


def test_offsets_beyond_32_bits():
    check_op(AddRmsNorm, far_apart(3, 64), randn(3, 64), randn(64))


def test_a_zero_row_and_a_nan_row_stay_apart():
    x = randn(300, 13)
    x[0], x[1] = 0, torch.nan
    out, _ = torch.ops.fusion.add_rms_norm(x, x, randn(13))
    assert (out[0] == 0).all() and out[1].isnan().all() and out[2:].isfinite().all()
