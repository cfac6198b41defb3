import itertools

import pytest
import torch

from fusion_kernels.linear_attention.gated_norm import GatedRmsNorm, MeanSquare
from fusion_kernels.linear_attention.lightning import LightningAttention, LightningStep
from fusion_passes.testing import as_float64
from fusion_passes.testing.accuracy import assert_accurate
from tests.harness import DEVICE, indices, randn
from tests.kernels.attention_cases import NAN, starts
from tests.kernels.helpers import DTYPES, check_op, far_apart

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
ops = torch.ops.fusion


def inputs(tokens, slots, k_dim=32, v_dim=32, dtype=torch.bfloat16, scale=1.0):
    """A head that never forgets, one that soon does, and one whose decay underflows."""
    qkv = randn(tokens, 3, 2 * k_dim + v_dim, dtype=dtype, scale=scale)
    slopes, state = torch.tensor([0.0, 0.05, 9.0], device=DEVICE), randn(slots, 3, k_dim, v_dim)
    return *qkv.split((k_dim, k_dim, v_dim), -1), slopes, state.float()


def check(q, k, v, slopes, state, *others, **options):
    """Compare the output and the state with the reference's in float64. Returns the output."""
    rounded, exact = state.clone(), state.double()
    unfused = LightningAttention.bind(q, k, v, slopes, rounded, *others, **options).reference()
    wide = as_float64((q, k, v, slopes))
    truth = LightningAttention.bind(*wide, exact, *others, **options).reference()
    out = ops.lightning_attention(q, k, v, slopes, state, *others, **options)
    assert_accurate(out, unfused, truth)
    assert torch.equal(state.isnan(), exact.isnan())
    assert_accurate(*(x.nan_to_num() for x in (state, rounded, exact)), q.dtype)
    return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("silu", [False, True])
def test_a_mixed_batch(silu, dtype):
    """Decodes, new and resumed prefills, an empty request, padding slots and padding tokens."""
    counts, slots = [1, 1, 70, 33, 0, 2, 3, 2], indices([5, 0, 2, 1, 3, -1, 7, 6])
    lengths = indices([9, 1, 70, 40, 5, 2, 3, 0])
    q, k, v, slopes, state = inputs(sum(counts) + 2, 7, dtype=dtype)
    state[[0, 2]], q[105:], k[105:] = NAN, NAN, NAN
    before = state.clone()
    out = check(q, k, v, slopes, state, slots, starts(counts), lengths, scale=0.3, silu=silu)
    assert not out[105:].any() and torch.equal(state[[3, 4, 6]], before[[3, 4, 6]])


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
def test_a_decode_batch(state_dtype):
    q, k, v, slopes, state = inputs(5, 5)
    state, slots = state.to(state_dtype), indices([3, -1, 0, 5, 1], torch.int32)
    state[0], q[1] = NAN, NAN
    before = state.clone()
    out = check(q, k, v, slopes, state, slots, None, indices([4, 4, 1, 4, 0]), silu=True)
    assert not out[[1, 3, 4]].any() and torch.equal(state[[1, 2, 4]], before[[1, 2, 4]])


@pytest.mark.parametrize(("k_dim", "v_dim"), [(128, 128), (24, 80), (256, 256)])
def test_head_sizes(k_dim, v_dim):
    check(*inputs(66, 2, k_dim, v_dim), indices([1, 0]), starts([65, 1]))
    check(*inputs(2, 2, k_dim, v_dim), indices([1, 0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_prefill_at_once_in_chunks_and_by_token_agree(dtype):
    q, k, v, slopes, _ = inputs(70, 1, dtype=dtype)

    def in_pieces(*ends):
        state, outs = torch.full((1, 3, 32, 32), NAN, device=DEVICE), []
        for start, end in itertools.pairwise((0, *ends)):
            bounds = starts([end - start]) if end - start > 1 else None
            piece = (x[start:end] for x in (q, k, v))
            outs.append(
                ops.lightning_attention(
                    *piece, slopes, state, indices([0]), bounds, indices([end]), silu=True
                )
            )
        return torch.cat(outs), state

    state = torch.zeros(1, 3, 32, 32, dtype=torch.float64, device=DEVICE)
    call = LightningAttention.bind(
        *as_float64((q, k, v, slopes)), state, indices([0]), starts([70]), silu=True
    )
    exact, by_token = (call.reference(), state), in_pieces(*range(1, 71))
    for results in (by_token, in_pieces(70), in_pieces(5, 6, 45, 70)):
        for result, unfused, truth in zip(results, by_token, exact, strict=True):
            assert_accurate(result, unfused, truth, dtype)


def test_an_infinite_slope_forgets_at_once():
    q, k, v, slopes, state = inputs(40, 1)
    slopes[1] = torch.inf
    assert check(q, k, v, slopes, state, indices([0]), starts([40])).isfinite().all()


def test_sums_above_float16s_range():
    q, k, v, slopes, state = inputs(80, 1, dtype=torch.float16, scale=40)
    out = check(q / 4000, k.abs(), v.abs(), slopes, state, indices([0]), starts([80]))
    assert state.max() > 65504 and out.isfinite().all()


def test_tokens_that_are_far_apart():
    q, k, v = far_apart(3, 3 * 96).unflatten(1, (3, 96)).chunk(3, -1)
    check(q, k, v, *inputs(3, 3)[3:], indices([2, 1, 0]))
    check(q, k, v, *inputs(3, 3)[3:], indices([2]), starts([3]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_leaves_the_old_state(dtype):
    *rows, state = inputs(2, 2, dtype=dtype)
    state = state.to(dtype).mT
    before = state.clone()
    check_op(LightningStep, *rows, state, 0.5, True)
    assert torch.equal(state, before)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["sigmoid", "silu"])
@pytest.mark.parametrize(("width", "group"), [(96, None), (96, 24), (20000, None)])
def test_gated_norm(width, group, activation, dtype):
    x, gate = randn(3, 2, 2 * width, dtype=dtype, scale=3).transpose(0, 1).chunk(2, -1)
    check_op(GatedRmsNorm, x, gate, randn(width), activation, 3e-7, 1.0, group)


@pytest.mark.parametrize(("width", "group"), [(96, None), (96, 24), (20000, None)])
def test_a_gate_before_the_norm(width, group):
    x, gate = randn(3, 2, 2 * width, scale=3).transpose(0, 1).chunk(2, -1)
    check_op(GatedRmsNorm, x, gate, randn(width), "silu", 3e-7, 1.0, group, gate_first=True)


def test_gated_norm_on_each_side_of_a_sum_over_ranks():
    x, gate, weight = *randn(2, 3, 64, dtype=torch.float32), randn(64)
    shards = list(zip(*(each.chunk(2, -1) for each in (x, gate, weight)), strict=True))
    total = sum(check_op(MeanSquare, shard[0])[0] for shard in shards)
    parts = [
        check_op(GatedRmsNorm, *shard, variance=total, variance_scale=0.5)[0] for shard in shards
    ]
    torch.testing.assert_close(torch.cat(parts, 1), ops.gated_rms_norm(x, gate, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_prefills_that_fill_the_card(dtype, silu):
    q, k, v = randn(8 * 200, 64, 3 * 128, dtype=dtype).chunk(3, -1)
    slopes, state = torch.rand(64, device=DEVICE) / 8, randn(8, 64, 128, 128, dtype=torch.float32)
    others = indices(range(8), torch.int32), starts([200] * 8)
    expected = check(q, k, v, slopes, state.clone(), *others, silu=silu)
    for _ in range(200):
        out = ops.lightning_attention(q, k, v, slopes, state.clone(), *others, silu=silu)
        assert torch.equal(out, expected)
