"""`gated_recurrence`, against its reference and against the rules as their papers write them."""

import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.linear_attention.recurrence import GatedRecurrence, RecurrenceConfig
from fusion_passes.testing import as_float64
from fusion_passes.testing.accuracy import assert_accurate
from tests.harness import DEVICE, indices, randn
from tests.kernels.helpers import far_apart, launch

op = torch.ops.fusion.gated_recurrence
BF16, F32 = torch.bfloat16, torch.float32
FORMS = ("delta", "per channel", "selective")
PER_TOKEN = ("q", "k", "v", "decay", "beta")
slow = pytest.mark.slow


def operands(form, tokens, heads=2, groups=1, k_dim=12, v_dim=20, dtype=BF16):
    """q, k and v are slices of one projection. Steps are small, so the state remembers for long."""
    sizes = [groups * k_dim, groups * k_dim, heads * v_dim]
    q, k, v = randn(tokens, sum(sizes), dtype=dtype).split(sizes, 1)
    gates = (heads, k_dim) if form == "per channel" else (heads,)
    given = {
        "q": q.unflatten(1, (groups, k_dim)),
        "k": k.unflatten(1, (groups, k_dim)),
        "v": v.unflatten(1, (heads, v_dim)),
        "decay": randn(tokens, *gates, dtype=dtype),
        "decay_bias": randn(*gates, dtype=F32) - 6,
        "rates": randn(heads, dtype=F32, scale=0.5),
        "log_rates": True,
    }
    if form == "selective":
        return given | {"rule": "selective", "skip": randn(heads, dtype=F32, scale=0.01)}
    beta = {"beta": randn(tokens, heads, dtype=dtype), "sigmoid": True, "beta_scale": 2.0}
    return given | beta | {"l2_eps": 1e-3, "scale": 0.3}


def rows_of(given, rows):
    return {name: x[rows] if name in PER_TOKEN else x for name, x in given.items()}


def by_the_book(given, state, dtype):
    """One request, with matrices. The state is rounded to its dtype after each token."""
    x = {name: each.to(dtype) for name, each in given.items() if torch.is_tensor(each)}
    q, k = (x[name].repeat_interleave(len(state) // x[name].shape[1], 1) for name in "qk")
    step, v, outs = F.softplus(x["decay"] + x["decay_bias"]), x["v"], []
    kept = torch.exp(-x["rates"].exp()[:, None] * step.view(*v.shape[:2], -1)).expand_as(k)
    transitions = torch.diag_embed(kept)
    if "beta" in x:
        q, k = (y / (y.square().sum(-1, True) + given["l2_eps"]).sqrt() for y in (q, k))
        q, step = q * given["scale"], 2 * x["beta"].sigmoid()
        transitions = transitions - (step[..., None] * k)[..., None] * (k * kept)[..., None, :]
    for t, transition in enumerate(transitions):
        held = transition @ state.to(dtype) + (step[t, :, None] * k[t])[..., None] * v[t, :, None]
        outs.append((q[t, :, None] @ held)[:, 0])
        state = held.to(state.dtype)
    return torch.stack(outs) + (x["skip"][:, None] * v if "skip" in x else 0), state


def check(given, config=None):
    """The output and the whole state. Returns both; slots that the reference leaves must stay."""
    ours, rounded, exact = (given | {"state": given["state"].clone()} for _ in range(3))
    out = op(**ours) if config is None else launch(GatedRecurrence, config, **ours)
    exact = as_float64(exact) | {"out_dtype": None}
    assert_accurate(out, *(GatedRecurrence.bind(**each).reference() for each in (rounded, exact)))
    states = [each["state"].nan_to_num(7.0) for each in (ours, rounded, exact, given)]
    assert_accurate(*states[:3])
    left = (states[2] == states[3]).flatten(1).all(1)
    assert torch.equal(states[0][left], states[3][left])
    return out, ours["state"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "state_dtype", "transposed"),
    [
        (BF16, F32, False),
        pytest.param(F32, F32, True, marks=slow),
        pytest.param(torch.float16, BF16, True, marks=slow),
    ],
)
def test_a_decode_with_grouped_heads(form, dtype, state_dtype, transposed):
    state = randn(1, 4, 12, 20, dtype=state_dtype, scale=0.01)
    given = operands(form, 1, heads=4, groups=2, dtype=dtype) | {"transposed": transposed}
    given["state"] = state.mT.contiguous() if transposed else state
    out, new = check(given, RecurrenceConfig(16) if transposed else None)
    book = by_the_book(given, state[0], F32), by_the_book(given, state[0].double(), torch.float64)
    assert_accurate(out, book[0][0].to(dtype), book[1][0])
    assert_accurate(new[0].mT if transposed else new[0], book[0][1], book[1][1])


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "v_dim"), [("delta", 128), ("selective", 80)])
def test_settled_states_wait_for_a_slow_producer(form, v_dim):
    given = operands(form, 3, heads=32, groups=8, k_dim=128, v_dim=v_dim) | {"transposed": True}
    width, slots = 32 * v_dim, indices([2, 0, 1])
    x, weight, taps = randn(3, 8192), randn(width, 8192, scale=0.01), randn(width, 4)
    before = randn(3, 3, width).mT, randn(3, 32, v_dim, 128, dtype=F32)

    def layer(settled):
        history, state = (each.clone() for each in before)
        shared = {"slots": slots, "first_slot": 1, "settled": settled}
        rows = torch.ops.fusion.fused_linear(x, [weight], [])[0]
        v = torch.ops.fusion.short_conv(rows, taps, history, **shared).view(3, 32, v_dim)
        return op(**given | {"v": v}, state=state, **shared), history, state

    expected, _ = layer(False), layer(True)  # Nothing may compile during the capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = layer(True)
    for _ in range(5):
        graph.replay()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    check(given | {"state": before[1], "settled": True})


@slow
@pytest.mark.oldest
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("state_dtype", [F32, BF16])
def test_a_thousand_steps_do_not_drift(form, state_dtype):
    """The interpreter takes every 50th step, and the reference the others. A GPU takes all."""
    given = operands(form, 1000, heads=1, k_dim=16, v_dim=16, dtype=F32)
    state, outs = torch.zeros(1, 1, 16, 16, dtype=state_dtype, device=DEVICE), []
    unfused = by_the_book(given, state[0], F32)
    exact = by_the_book(given, state[0].double(), torch.float64)
    for t in range(1000):
        call = rows_of(given, slice(t, t + 1)) | {"state": state}
        has_kernel = DEVICE == "cuda" or t % 50 == 49
        outs.append(op(**call) if has_kernel else GatedRecurrence.bind(**call).reference())
    assert_accurate(torch.cat(outs)[-100:], unfused[0][-100:], exact[0][-100:])
    assert_accurate(state[0], unfused[1], exact[1])


@slow
@pytest.mark.newest
def test_the_kernel_alone_does_not_drift():
    given = operands("per channel", 1000, heads=1, k_dim=16, v_dim=16, dtype=F32)
    state = torch.zeros(1, 1, 16, 16, device=DEVICE)
    unfused = by_the_book(given, state[0], F32)
    exact = by_the_book(given, state[0].double(), torch.float64)
    out = op(**given, state=state, query_starts=indices([0, 1000]))
    assert_accurate(out[-100:], unfused[0][-100:], exact[0][-100:])
    assert_accurate(state[0], unfused[1], exact[1])


def test_padding_and_neighbours_are_untouched_and_a_new_request_starts_from_zero():
    given = operands("delta", 6, heads=1)
    pages = torch.full((5, 300), torch.nan, device=DEVICE)  # As vLLM's, they hold more than this.
    state = pages[:, 16:256].view(5, 1, 12, 20)
    state[2] = randn(1, 12, 20)
    given["v"][[1, 2, 4, 5]] = torch.nan
    given |= {"slots": indices([2, -1, 0, 4, 5, 1]), "lengths": indices([9, 9, 9, 1, 9, 0])}
    expected, new = check(given | {"state": state, "first_slot": 1})
    out = op(**given, state=state, first_slot=1)
    assert torch.equal(out, expected) and torch.equal(state[[2, 4]], new[[2, 4]])
    assert not out[[1, 2, 4, 5]].any() and out[[0, 3]].isfinite().all()
    assert pages.isfinite().sum(1).tolist() == [0, 0, 240, 0, 240]


@slow
def test_requests_of_several_tokens_and_tokens_after_the_last():
    given = operands("selective", 7, heads=1) | {"state": randn(4, 1, 12, 20, dtype=F32)}
    starts = indices([0, 3, 3, 4, 5], torch.int32)
    out, _ = check(given | {"slots": indices([3, 1, -1, 0]), "query_starts": starts})
    assert out.flatten(1).any(1).tolist() == [True, True, True, False, True, False, False]


@slow
@pytest.mark.parametrize("form", FORMS)
def test_a_draft_rejected_at_each_position(form):
    given, start = operands(form, 5, heads=1, dtype=F32), randn(7, 1, 12, 20, dtype=F32)
    table, drafted = indices([[4, 1, 5]], torch.int32), rows_of(given, slice(3))
    _, state = check(drafted | {"state": start, "slots": table, "query_starts": indices([0, 3])})
    for accepted in (1, 2, 3):
        call = {"state": state, "slots": table, "accepted": indices([accepted])}
        out, new = check(rows_of(given, slice(3, 5)) | call | {"query_starts": indices([0, 2])})
        history = rows_of(given, [*range(accepted), 3, 4])
        unfused = by_the_book(history, start[4], F32)
        exact = by_the_book(history, start[4].double(), torch.float64)
        assert_accurate(out, unfused[0][-2:], exact[0][-2:])
        assert_accurate(new[1], unfused[1], exact[1])


@slow
def test_a_table_with_holes_too_few_slots_or_a_count_outside_it():
    given = operands("delta", 7, heads=1) | {"state": randn(8, 1, 12, 20, dtype=F32)}
    given |= {"slots": indices([[1, 2], [-1, 3], [4, 5], [6, 7]]), "out_dtype": F32}
    given |= {"query_starts": indices([0, 3, 5, 6, 7]), "accepted": indices([1, 2, 0, 3])}
    out, state = check(given)
    assert (state != given["state"]).flatten(1).any(1).nonzero().flatten().tolist() == [1, 2, 3]
    assert not out[5:].any()


@slow
def test_gates_that_are_given_as_they_are_and_extreme_ones():
    given = operands("delta", 1, heads=4, dtype=F32) | {"state": randn(1, 4, 12, 20, dtype=F32)}
    plain = dict.fromkeys(("rates", "decay_bias", "l2_eps")) | {"log_rates": False}
    decay = torch.tensor([[0, -0.1, -torch.inf, -3]], device=DEVICE)
    check(given | plain | {"decay": decay, "sigmoid": False})
    given = operands("selective", 1, heads=4, dtype=F32) | {"skip": None, "decay_bias": None}
    steps = torch.tensor([[-25.0, -9.0, 19.0, 200.0]], device=DEVICE)
    given |= {"decay": steps, "rates": -steps[0].abs(), "log_rates": False}
    _, state = check(given | {"state": torch.zeros(1, 4, 12, 20, device=DEVICE)})
    expected = (
        F.softplus(steps[0])[:, None, None] * given["k"][0, 0, :, None] * given["v"][0, :, None]
    )
    torch.testing.assert_close(state[0], expected, rtol=1e-5, atol=0)


@slow
def test_a_slot_past_32_bit_offsets():
    given = operands("delta", 1, heads=1) | {"slots": indices([2], torch.int32)}
    state = far_apart(3, 240).view(3, 1, 12, 20)
    expected, new = check(given | {"state": state})
    assert torch.equal(op(**given, state=state), expected) and torch.equal(state, new)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rule": "hebb"}, "rule must be one of"),
        ({"beta": None}, r"needs a beta of shape \[3, 2\]"),
        ({"rule": "selective"}, "takes no beta"),
        ({"rates": None}, "decay_bias and log_rates need rates"),
        ({"decay": randn(3, 2, 20)}, "decay must be"),
        ({"transposed": True}, r"the state must be \[slots, 2, 20, 12\]"),
        ({"q": randn(3, 3, 12), "k": randn(3, 3, 12)}, "does not go with q"),
        ({"slots": indices([0, 1])}, "2 requests need as many tokens, not 3"),
        ({"accepted": indices([1, 1, 1])}, "accepted needs a row of slots"),
        ({"query_starts": indices([0, 3])}, "query_starts needs 4 entries"),
        ({"l2_eps": -1.0}, "l2_eps must be finite and not negative"),
    ],
)
def test_bad_input_raises(change, message):
    with pytest.raises(ValueError, match=f"fusion::gated_recurrence: .*{message}"):
        op(**operands("delta", 3) | {"state": randn(3, 2, 12, 20)} | change)
