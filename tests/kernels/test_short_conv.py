"""`short_conv`, against one convolution over each request's whole history."""

import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.linear_attention.short_conv import ShortConv
from fusion_passes.testing.accuracy import assert_accurate
from tests.harness import DEVICE, indices, randn
from tests.kernels.helpers import far_apart, launch

op = torch.ops.fusion.short_conv
CHANNELS = 20


def both(x, weight, state, *args, per_thread=None, **kwargs):
    """Run the kernel in place, and require the reference to agree with it."""
    twin = state.clone()
    expected = ShortConv.bind(x, weight, twin, *args, **kwargs).reference()
    out = launch(ShortConv, per_thread, x, weight, state, *args, **kwargs)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(state, twin, rtol=0, atol=0, equal_nan=True)
    return out


def assert_continues(out, history, weight, bias=None, silu=False):
    def whole(dtype):
        x = F.pad(history.t().to(dtype), (weight.shape[1] - 1, 0))
        shift = None if bias is None else bias.to(dtype)
        y = F.conv1d(x, weight[:, None].to(dtype), shift, groups=CHANNELS).t()[-len(out) :]
        return F.silu(y) if silu else y

    assert_accurate(out, whole(torch.float32).to(out.dtype), whole(torch.float64))


@pytest.mark.parametrize(
    ("width", "columns", "dtype"),
    [(4, 4, torch.bfloat16), (3, 2, torch.float32), (2, 5, torch.float16)],
)
def test_decodes_in_both_layouts(width, columns, dtype):
    x, weight = randn(5, 3 * CHANNELS, dtype=dtype)[:, ::3], randn(CHANNELS, width, dtype=dtype)
    bias, state = randn(CHANNELS, dtype=torch.float32), x.new_zeros(1, CHANNELS, columns)
    state = state if width == columns else state.mT.contiguous().mT
    per_thread = 4 if width == 3 else None
    outs = [both(row[None], weight, state, bias, True, per_thread=per_thread) for row in x]
    assert_continues(torch.cat(outs), x, weight, bias, silu=True)
    assert torch.equal(state[0], x[-columns:].t())


def test_a_mixed_batch_leaves_padding_and_neighbours():
    x, weight, earlier = randn(11, CHANNELS), randn(CHANNELS, 4), randn(3, CHANNELS)
    pages = torch.full((5, 4, CHANNELS), torch.nan, dtype=x.dtype, device=DEVICE)
    pages[3, :3] = earlier
    requests = {"slots": indices([3, 0, 1, -1, 2]), "lengths": indices([9, 9, 2, 9, 0])}
    requests |= {"query_starts": indices([0, 5, 6, 8, 9, 10]), "first_slot": 1}
    out = both(x, weight, pages[:, :3].mT, **requests, out_dtype=torch.float32)
    assert_continues(out[:5], torch.cat((earlier, x[:5])), weight)
    assert_continues(out[6:8], x[6:8], weight)
    assert not out[[5, 8, 9, 10]].any()
    assert pages.isfinite().all(2).sum(1).tolist() == [0, 3, 0, 3, 0]


@pytest.mark.parametrize("accepted", [1, 2, 3])
def test_a_draft_rejected_at_each_position(accepted):
    x, weight, state = randn(6, CHANNELS), randn(CHANNELS, 4), randn(1, 5, CHANNELS).mT
    earlier = state[0, :, :3].t().clone()
    both(x[:3], weight, state, query_starts=indices([0, 3]), accepted=indices([1]))
    out = both(x[3:5], weight, state, query_starts=indices([0, 2]), accepted=indices([accepted]))
    assert_continues(out, torch.cat((earlier, x[:accepted], x[3:5])), weight)
    out = both(x[5:], weight, state, accepted=indices([1]))
    assert_continues(out, torch.cat((earlier, x[:accepted], x[3:4], x[5:])), weight)


def test_a_draft_that_the_state_has_no_room_for_is_padding():
    x, weight, state = randn(5, CHANNELS), randn(CHANNELS, 4), randn(3, CHANNELS, 4)
    before = state.clone()
    requests = {"query_starts": indices([0, 3, 4, 5]), "accepted": indices([1, 3, 0])}
    assert not both(x, weight, state, **requests).any() and torch.equal(state, before)


@pytest.mark.slow
def test_a_slot_past_32_bit_offsets():
    state = far_apart(3, 3 * CHANNELS).view(3, CHANNELS, 3)
    both(randn(1, CHANNELS), randn(CHANNELS, 4), state, slots=indices([2], torch.int32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": randn(8, 1)}, r"the weight must be \[8, 2 or more\]"),
        ({"state": randn(3, 8, 2)}, r"the state must be \[slots, 8, 3 to 32\]"),
        ({"slots": indices([[0], [1], [2]])}, "slots must have one dimension"),
        ({"first_slot": -1}, "first_slot must not be negative"),
    ],
)
def test_bad_input_raises(change, message):
    with pytest.raises(ValueError, match=f"fusion::short_conv: .*{message}"):
        op(**{"x": randn(3, 8), "weight": randn(8, 4), "state": randn(3, 8, 3)} | change)
