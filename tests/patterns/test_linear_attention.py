import pytest
import torch
import torch.nn.functional as F

from tests.harness import check, randn
from tests.patterns.spellings import norm

pytestmark = pytest.mark.slow
ops = torch.ops.fusion
PASS = ["linear_attention"]


def step(qkv, state, slopes, activation=F.silu, decay=lambda slopes: (-slopes).exp()):
    q, k, v = activation(qkv).chunk(3, -1)
    state = k.mT @ v + state * decay(slopes)
    return q @ state, state


def step_inputs(*slopes):
    return randn(2, 4, 1, 48), randn(2, 4, 16, 16), randn(*slopes or (4, 1, 1)).abs()


@pytest.mark.parametrize(
    ("activation", "folded"),
    [(F.silu, True), (lambda x: x * x.sigmoid(), True), (lambda x: x * (2 * x).sigmoid(), False)],
)
def test_only_silu_is_folded_into_a_step(activation, folded):
    backend = check(lambda *xs: step(*xs, activation), *step_inputs(), passes=PASS)
    (call,) = backend.calls(ops.lightning_step.default)
    assert call.kwargs.get("silu", False) == folded


@pytest.mark.parametrize(
    ("slopes", "decay"),
    [((4, 16, 1), lambda s: (-s).exp()), ((2, 1, 1, 1), lambda s: (-s).exp()), ((), torch.exp)],
)
def test_other_decays_are_refused(slopes, decay):
    backend = check(lambda *xs: step(*xs, decay=decay), *step_inputs(*slopes), passes=PASS)
    assert not backend.report.counts
    assert "does not decay by exp(-slope)" in backend.report.skipped[0].reason


def test_a_widened_state_stays_wide():
    def function(qkv, state, slopes):
        return step(qkv.float(), state.float(), slopes.float())

    (call,) = check(function, *step_inputs(), passes=PASS).calls(ops.lightning_step.default)
    assert call.meta["val"][1].dtype == torch.float32


def by_groups(x, gate, weight):
    groups = x.float().unflatten(-1, (4, 8))
    normed = groups * torch.rsqrt(groups.pow(2).mean(-1, keepdim=True) + 1e-5)
    return (normed.flatten(-2) * weight * gate.float().sigmoid()).to(x.dtype)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, gate, weight: gate.sigmoid() * norm(x, weight),
        lambda x, gate, weight: (norm(x, weight) * F.silu(gate.float())).to(x.dtype),
        lambda x, gate, weight: F.rms_norm(x, (32,), eps=1e-5) * gate.sigmoid() * (1 + weight),
        by_groups,
    ],
    ids=["sigmoid", "silu", "weight last", "groups"],
)
def test_spellings_of_a_gated_norm(function):
    backend = check(function, *randn(2, 3, 32), randn(32), passes=PASS)
    assert backend.report.counts == {"linear_attention": 1}
    assert "aten.mul" not in backend.after[0].code


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, g, w: ((n := norm(x, w)) * g.sigmoid(), n), "second consumer"),
        (lambda x, g, w: norm(x, w) * g[:, :1].sigmoid(), "differ in shape"),
        (lambda x, g, w: norm(x * g.sigmoid(), w), None),
        (lambda x, g, w: norm(x, w) * F.gelu(g), None),
    ],
)
def test_near_misses_of_a_gated_norm(function, reason):
    backend = check(function, *randn(2, 3, 32), randn(32), passes=PASS)
    assert not backend.report.counts
    assert [reason in skip.reason for skip in backend.report.skipped] == [True] * bool(reason)


@torch.library.custom_op("fusion_test::all_reduce", mutates_args=())
def all_reduce(x: torch.Tensor) -> torch.Tensor:
    """As if another rank had added its own variance."""
    return x + 5


all_reduce.register_fake(torch.empty_like)


def test_nothing_is_fused_across_an_all_reduce():
    def function(x, gate, weight):
        wide = x.float()
        variance = all_reduce(wide.pow(2).mean(-1, keepdim=True)) / 2
        return gate.sigmoid() * ((wide * torch.rsqrt(variance + 1e-5)).to(x.dtype) * weight)

    backend = check(function, *randn(2, 3, 32), randn(32), passes=PASS)
    calls = [node.target for node in backend.after[0].graph.nodes if node.op == "call_function"]
    assert [call._opname for call in calls] == ["mean_square", "all_reduce", "gated_rms_norm"]


def test_a_decay_that_is_rounded_on_purpose_is_left():
    def function(qkv, state, slopes):
        return step(qkv, state, slopes, decay=lambda s: (-s.float()).exp().to(s.dtype))

    qkv, state, slopes = step_inputs()
    backend = check(function, qkv.float(), state.float(), slopes, passes=PASS)
    assert backend.reasons == {("linear_attention", "it rounds to a lower precision on the way")}
