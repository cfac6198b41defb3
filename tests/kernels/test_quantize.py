import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.quant.kernel import RowConfig
from fusion_kernels.quant.ops import ActivationQuant, NormQuant, Quantize
from fusion_kernels.runtime.op import FP8
from tests.harness import randn
from tests.kernels.helpers import DTYPES, far_apart, launch
from tests.kernels.quant_cases import EIGHT_BITS, SCHEMES, assert_same_steps, scalar

ops = torch.ops.fusion
each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
each_dtype = pytest.mark.parametrize("dtype", EIGHT_BITS, ids=str)


def check(op, *args, config=None, **kwargs):
    results = launch(op, config, *args, **kwargs) if config else op.overload(*args, **kwargs)
    expected = op.bind(*args, **kwargs).reference()
    assert_same_steps(results[0], expected[0])
    rows = results[0][..., 0].numel() if kwargs.get("column_major") else None
    scales = results[1][..., :rows], expected[1][..., :rows]
    torch.testing.assert_close(*scales, rtol=1e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(results[2:], type(results)(expected[2:]), rtol=0, atol=0)
    return results


def test_the_reference_is_the_usual_spelling():
    x = randn(3, 256, dtype=torch.float32)
    steps, scales = Quantize.bind(x, group=128).reference()
    groups = x.view(3, 2, 128)
    torch.testing.assert_close(scales, groups.abs().amax(2) / 448)
    assert_same_steps(steps, (groups / scales[..., None]).to(FP8).view(3, 256))
    steps, scales = Quantize.bind(x, torch.int8, scale_ub=scalar(2.0)).reference()
    torch.testing.assert_close(scales, torch.full_like(scales, 2 / 127))
    assert_same_steps(steps, (x / scales).round().clamp(-128, 127).to(torch.int8))
    _, scales = Quantize.bind(x, power_of_two=True).reference()
    torch.testing.assert_close(scales, (x.abs().amax(1, True) / 448).log2().ceil().exp2())
    _, scales = Quantize.bind(scalar(112.0), power_of_two=True).reference()
    assert scales.item() == 0.25


@each_scheme
@each_dtype
def test_schemes_on_a_ragged_width(scheme, dtype):
    check(Quantize, randn(2, 3, 330), dtype, **scheme)


@each_scheme
@each_dtype
def test_zeros_outliers_infinities_and_nan(scheme, dtype):
    x = randn(7, 200)
    x[0], x[1, :128], x[2, 5], x[3, 7], x[4, 150], x[5, 3] = 0, 0, 3e4, torch.inf, -3e38, torch.nan
    x[6] = 1e-36  # Its scale has no finite reciprocal.
    steps, scales = check(Quantize, x, dtype, **scheme)
    assert not steps[0].float().any() and not steps[1, :128].float().any()
    assert steps[[0, 1, 2, 4, 6]].float().isfinite().all()
    assert "static_scale" in scheme or scales[5, 0].isnan()


@each_scheme
@each_dtype
def test_norm(scheme, dtype):
    x, residual = randn(5, 700, scale=1e-3)[:, 7:340], randn(5, 333, scale=1e-3)
    check(
        NormQuant, x, residual, randn(333, dtype=torch.float32), 3e-7, 1.0, randn(333),
        torch.float32, dtype, config=RowConfig(2, 128, 2), **scheme,
    )  # fmt: skip


@each_scheme
@each_dtype
def test_gate(scheme, dtype):
    options = {"limit": 2.0, "gate_dtype": torch.float32, "config": RowConfig(2, 128, 2)}
    check(ActivationQuant, randn(5, 2 * 333), dtype=dtype, **options, **scheme)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_values_are_rounded_as_the_unfused_ops_would_leave_them(source):
    x, up, weight = *randn(2, 3, 192, dtype=source), randn(192, dtype=source)
    normed, gated = F.rms_norm(x.float(), (192,), weight.float(), 1e-6), F.gelu(x.float()) * up
    fused = ops.norm_quant(x, None, weight), ops.activation_quant(x, up, "gelu")
    for (steps, scales), unfused in zip(fused, (normed, gated), strict=True):
        expected = ops.quantize(unfused.to(source))
        assert_same_steps(steps, expected[0])
        torch.testing.assert_close(scales, expected[1], rtol=1e-6, atol=0)


@pytest.mark.parametrize(("multiple", "rows"), [(1, 6), (4, 8)])
def test_column_major_scales(multiple, rows):
    x = randn(2, 3, 330)
    _, scales = check(Quantize, x, group=64, column_major=True, row_multiple=multiple)
    assert scales.shape == (6, rows)
    assert torch.equal(scales[:, :6].t(), ops.quantize(x, group=64)[1].flatten(0, 1))


@pytest.mark.parametrize("shape", [(1, 13), (1, 12288), (3, 70000)], ids=str)
@pytest.mark.parametrize("group", [0, 128])
def test_narrow_and_wide_rows(shape, group):
    check(NormQuant, randn(*shape), norm_dtype=torch.float32, group=group)


def test_strides_and_offsets_past_32_bits():
    check(Quantize, randn(3, 2, 128, 4).permute(1, 0, 3, 2), group=64)
    check(ActivationQuant, far_apart(3, 64), far_apart(3, 64), gate_dtype=torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("group", [0, 128])
def test_many_rows(group):
    x, options = randn(1000, 2 * 3072), {"group": group, "column_major": True}
    check(Quantize, x, **options)
    check(NormQuant, x, x.flip(0), norm_dtype=torch.float32, **options)
    check(ActivationQuant, x, gate_dtype=torch.float32, **options)
