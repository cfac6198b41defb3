import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.rope.qk_norm_rope import QKNormRope
from tests.harness import indices, randn
from tests.kernels.helpers import DTYPES, check_op, far_apart


def inputs(tokens=(5,), heads=(4, 2), head_dim=32, width=None, dtype=torch.bfloat16):
    """q and k as slices of one packed tensor, then cos and sin."""
    q, k = randn(*tokens, sum(heads), head_dim, dtype=dtype).split(heads, -2)
    return q, k, *randn(2, *tokens, width or head_dim, dtype=dtype)


def weights(*shape, dtype=torch.bfloat16):
    q_weight, k_weight = randn(2, *shape, dtype=dtype)
    return {"norm": "head", "q_weight": q_weight, "k_weight": k_weight}


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_reference_multiplies_complex_numbers(interleaved):
    q, k, _, _ = inputs(head_dim=8, dtype=torch.float64)
    angle, options = randn(5, 4, dtype=torch.float64), weights(8, dtype=torch.float64)
    call = QKNormRope.bind(q, k, angle.cos(), angle.sin(), interleaved=interleaved, **options)

    def as_complex(x):
        return torch.complex(
            *(x.unflatten(-1, (4, 2)).unbind(-1) if interleaved else x.chunk(2, -1))
        )

    for x, out, weight in zip((q, k), call.reference(), ("q_weight", "k_weight"), strict=True):
        normed = F.rms_norm(x, (8,), options[weight], 1e-6)
        torch.testing.assert_close(
            as_complex(out), as_complex(normed) * (1j * angle[:, None]).exp()
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [16, 32])
def test_pairings_and_angle_widths(dtype, interleaved, width):
    options = weights(32, dtype=dtype)
    check_op(QKNormRope, *inputs(width=width, dtype=dtype), interleaved=interleaved, **options)


@pytest.mark.parametrize(
    ("heads", "head_dim"), [((7, 1), 80), ((3, 3), 96), ((2, 1), 256), ((1, 2), 512), ((6, 2), 2)]
)
def test_head_sizes_and_ratios(heads, head_dim):
    check_op(QKNormRope, *inputs((2, 3), heads, head_dim), **weights(head_dim))


@pytest.mark.parametrize("tokens", [1, 8, 9])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_unrotated_tail_is_the_normalised_input(tokens, interleaved):
    q, k, cos, sin = inputs((tokens,), (1, 1), 128, width=32)
    options = weights(128)
    out, _ = check_op(QKNormRope, q, k, cos, sin, rotary_dim=64, interleaved=interleaved, **options)
    normed = F.rms_norm(q.float(), (128,), options["q_weight"].float(), 1e-6)
    torch.testing.assert_close(out[..., 64:], normed[..., 64:].bfloat16())


def test_a_one_hot_channel_turns_into_its_neighbour():
    q = torch.zeros_like(randn(1, 1, 8, dtype=torch.float32))
    q[..., 2] = 1
    angle = randn(9, 4, dtype=torch.float32)
    out, _ = check_op(QKNormRope, q, q, angle.cos(), angle.sin(), indices([5]), interleaved=True)
    expected = torch.zeros_like(q)
    expected[..., 2], expected[..., 3] = angle[5, 1].cos(), angle[5, 1].sin()
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("eps", [1e-5, 1e-6, 3e-7])
def test_epsilon_matters_on_small_inputs(eps):
    q, k, cos, sin = inputs()
    check_op(QKNormRope, q * 1e-4, k * 1e-4, cos, sin, norm="head", eps=eps)


def test_bias_offset_and_mixed_dtypes():
    q, k, cos, sin = inputs(width=8)
    check_op(
        QKNormRope, q, k, cos.float(), sin.float(), q_bias=randn(32), k_bias=randn(2, 32),
        weight_offset=1.0, rotary_dim=16, out_dtype=torch.float32,
        **weights(32, dtype=torch.float32),
    )  # fmt: skip


def test_a_norm_across_heads():
    options = {"norm": "all_heads", "q_weight": randn(6, 24), "k_weight": randn(3, 24)}
    check_op(QKNormRope, *inputs((2, 3), (6, 3), 24), **options)


def test_strides_and_broadcast_angles():
    q, k = randn(2, 4, 3, 32).transpose(1, 2), randn(2, 5, 2, 64)[:, 1:4, :, ::2]
    check_op(QKNormRope, q, k, randn(1, 3, 32), randn(32, 3).t()[None], **weights(32))


def test_offsets_beyond_32_bits():
    q, k = far_apart(3, 96).unflatten(1, (3, 32)).split((2, 1), 1)
    check_op(QKNormRope, q, k, randn(3, 16), randn(3, 16))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_positions_outside_the_table_read_inside_it(dtype):
    q, k, _, _ = inputs()
    moat = torch.full_like(randn(30, 32), torch.nan)
    moat[10:20] = randn(10, 32)
    cos, sin = moat[10:20].chunk(2, -1)
    out, _ = check_op(QKNormRope, q, k, cos, sin, indices([3, -1, 10, -11, 2**31 - 1], dtype))
    inside = indices([3, 9, 9, 0, 9])
    assert torch.equal(out, torch.ops.fusion.qk_norm_rope(q, k, cos[inside], sin[inside])[0])


@pytest.mark.parametrize(
    ("mrope_interleaved", "rows"), [(False, "0000001111112222"), (True, "0120120120120100")]
)
def test_mrope_uses_all_three_rows(mrope_interleaved, rows):
    rows, section = [int(row) for row in rows], [rows.count(row) for row in "012"]
    q, k, _, _ = inputs()
    cos, sin = randn(2, 50, 16)
    positions = torch.randperm(50, device=q.device)[:15].reshape(3, 5)
    out, _ = check_op(
        QKNormRope, q, k, cos, sin, positions, mrope_section=section,
        mrope_interleaved=mrope_interleaved,
    )  # fmt: skip
    picked = [table.gather(0, positions[rows].t()) for table in (cos, sin)]
    torch.testing.assert_close(out, torch.ops.fusion.qk_norm_rope(q, k, *picked)[0])


def test_nan_in_a_padding_row_stays_there():
    q, k, cos, sin = inputs()
    clean, _ = torch.ops.fusion.qk_norm_rope(q, k, cos, sin, norm="head")
    q[3:] = torch.nan
    assert torch.equal(torch.ops.fusion.qk_norm_rope(q, k, cos, sin, norm="head")[0][:3], clean[:3])
