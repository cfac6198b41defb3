import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.gate.copy_rows import CopyRows
from fusion_kernels.gate.gated_activation import ACTIVATIONS, GatedActivation
from tests.harness import randn
from tests.kernels.helpers import DTYPES, check_op, far_apart


def test_the_reference_is_pytorchs():
    gate, up = randn(2, 3, 40, dtype=torch.float64, scale=3)
    for name, activated in [
        ("silu", F.silu(gate)),
        ("sigmoid", gate.sigmoid()),
        ("gelu", F.gelu(gate)),
        ("gelu_tanh", F.gelu(gate, approximate="tanh")),
    ]:
        packed = torch.cat((gate, up), -1)
        torch.testing.assert_close(
            GatedActivation.bind(packed, None, name).reference(), activated * up
        )
    clamped = F.silu(gate.clamp(max=2)) * up.clamp(-2, 2)
    torch.testing.assert_close(GatedActivation.bind(gate, up, limit=2.0).reference(), clamped)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(dtype, activation):
    gate, up = randn(2, 3, 1100, dtype=dtype, scale=3)
    check_op(GatedActivation, gate, up, activation)


@pytest.mark.parametrize("shape", [(1, 26), (2, 3, 2200), (256, 16), (257, 16)])
def test_packed_halves(shape):
    check_op(GatedActivation, randn(*shape, scale=3))


def test_a_copy_of_strided_rows():
    x = randn(3, 4, 80)[..., 40:]
    assert torch.equal(*check_op(CopyRows, x), x)


def test_clamped_and_interleaved():
    x = randn(5, 192, scale=6)
    check_op(GatedActivation, x[:, ::2], x[:, 1::2], limit=7.0, alpha=1.702, up_offset=1.0)


def test_strides_and_offsets_beyond_32_bits():
    check_op(GatedActivation, randn(2, 4, 2112)[:, 1:, :1536])
    check_op(GatedActivation, far_apart(3, 64), randn(64, 3).t(), out_dtype=torch.float32)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_extreme_values(activation):
    gate = randn(4)
    gate[:3] = torch.tensor([-3e4, 3e4, torch.nan])
    out = torch.ops.fusion.gated_activation(gate, torch.ones_like(gate), activation, limit=1e5)
    largest = gate[1] ** {"relu_squared": 2, "sigmoid": 0}.get(activation, 1)
    assert out[0] == 0 and out[1] == largest and out[2].isnan() and out[3].isfinite()
