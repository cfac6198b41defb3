import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.cards.card import HOPPER, Card
from fusion_passes.testing import RecordingBackend
from fusion_patterns.idioms.linear_layers import linear
from fusion_patterns.idioms.norms import add_norm
from fusion_patterns.rules.fused_linear import FusedLinearPattern
from fusion_patterns.terms import named, optional
from tests.harness import check, parameter, randn
from tests.patterns.spellings import norm, wide

FUSED = torch.ops.fusion.fused_linear.default


def weights(*widths, k=32):
    return [parameter(randn(n, k, scale=k**-0.5)) for n in widths]


def fused(function, *inputs, **options):
    """For each fused op, its number of weights and the options that it was given."""
    backend = check(function, *inputs, passes=["fused_linear"], **options)
    assert not backend.calls(torch.ops.aten.mm.default), str(backend.report)
    return [(len(call.args[1]), call.kwargs) for call in backend.calls(FUSED)]


def test_four_siblings_make_two_launches_that_each_have_the_norm():
    def function(x, gain, *layers):
        x = norm(x, gain)
        return [F.linear(x, weight) for weight in layers]

    backend = RecordingBackend(["fused_linear"], force=False, card=HOPPER)
    calls = fused(function, randn(1, 1, 32), randn(32), *weights(8, 5, 8, 3), backend=backend)
    assert sorted(count for count, _ in calls) == [1, 3]
    assert all(options["norm"] for _, options in calls)


@pytest.mark.parametrize("up_first", [False, True])
def test_packed_halves_join_the_launch_only_with_the_gate_first(up_first):
    def function(x, weight, bias):
        gate, up = F.linear(x, weight, bias).chunk(2, -1)[:: -1 if up_first else 1]
        return F.gelu(gate) * up

    ((_, options),) = fused(function, randn(3, 32), *weights(16), randn(16))
    assert options.get("activation") == (None if up_first else "gelu")


def test_a_gate_whose_input_is_used_elsewhere_stays_outside():
    def function(x, gate, up):
        return F.silu(g := F.linear(x, gate)) * F.linear(x, up), g

    assert fused(function, randn(3, 32), *weights(8, 8)) == [(2, {"constant_weights": True})]


@pytest.mark.parametrize("leading", [(3,), (1, 3)])
def test_a_separate_bias_and_a_residual(leading):
    def function(x, weight, bias, residual):
        return residual + (F.linear(x, weight) + bias)

    ((_, options),) = fused(
        function, randn(*leading, 32), *weights(8), randn(8), randn(*leading, 8)
    )
    assert "residual" in options


def test_the_form_that_max_autotune_gives_one_token():
    def function(x, weight):
        return (wide(x).unsqueeze(2) * wide(weight.t()).unsqueeze(0)).sum(1).to(x.dtype)

    assert len(fused(function, randn(1, 32), *weights(8))) == 1


def test_a_sibling_that_inductor_has_padded_joins_the_others():
    def function(x, q, k, q_bias, k_bias):
        return F.linear(F.pad(x, (0, 0, 0, 5)), q, q_bias)[:-5], F.linear(x, k, k_bias)

    ((count, _),) = fused(function, randn(3, 32), *weights(8, 4), randn(8), randn(4))
    assert count == 2


@pytest.mark.parametrize("kept", [5, 6])
def test_a_weight_that_inductor_has_padded(kept):
    def function(x, weight):
        return (F.pad(x, (0, 2, 0, 5)) @ F.pad(weight.t(), (0, 3, 0, 2)))[:-5][:, :kept]

    backend = check(function, randn(3, 30), randn(5, 30), passes=["fused_linear"])
    assert backend.report.counts["fused_linear"] == (kept == 5)


def test_only_inputs_that_nothing_writes_are_read_early():
    def computed(x, gain, weight):
        return F.linear(x, weight * 2)

    def computed_gain(x, gain, weight):
        return F.linear(norm(x, gain * 2), weight)

    def updated(x, gain, weight):
        out = F.linear(x, weight)
        weight.mul_(2)
        return out

    for function in (computed, computed_gain, updated):
        ((_, options),) = fused(function, randn(1, 32), parameter(randn(32)), *weights(8))
        assert "constant_weights" not in options


def test_weights_are_the_models_own():
    layers, x = weights(8, 4), randn(1, 32)
    compiled = torch.compile(lambda x: [F.linear(x, w) for w in layers], backend=RecordingBackend())
    before = compiled(x)
    layers[1].mul_(2)
    assert torch.equal(compiled(x)[1], 2 * before[1])


def test_nothing_moves_across_an_opaque_op():
    @torch.library.custom_op("fusion_test::sum_over_ranks", mutates_args=())
    def all_reduce(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    all_reduce.register_fake(torch.empty_like)

    def function(x, gain, down, up):
        return F.linear(norm(all_reduce(F.linear(x, down)) + x, gain), up)

    (_, first), (_, second) = fused(function, randn(3, 32), randn(32), *weights(32, 8))
    assert "residual" not in first and second["x_residual"] is not None


@pytest.mark.parametrize("tokens", [1, 3])
def test_weights_stored_as_inputs_by_outputs(tokens):
    def function(x, gain, bias, first, second, third):
        normed = norm(x, gain)
        return (torch.addmm(bias, normed, first) + x).tanh() @ second, F.linear(x, third)

    layers = (randn(32, n, scale=0.2) for n in (32, 8, 16))
    arguments = randn(tokens, 32), randn(32), randn(32), next(layers), next(layers)
    (_, first), *others = fused(function, *arguments, next(layers).t())
    assert first["norm"] and first["residual"] is not None and len(others) == 2


def test_a_weight_with_gaps_both_ways_is_a_near_miss():
    backend = check(F.linear, randn(1, 32), randn(8, 64)[:, ::2], passes=["all"])
    assert ["nor its columns are dense" in reason for _, reason in backend.reasons] == [True]


def gated(x, weight):
    gate, up = F.linear(x, weight).chunk(2, -1)
    return F.silu(gate) * up


@pytest.mark.parametrize(
    ("card", "tokens", "dtype", "reason"),
    [
        (HOPPER, 1, torch.bfloat16, None),
        (Card("sm_80"), 1, torch.float16, None),
        (HOPPER, 2, torch.bfloat16, "no kernel is known to beat cuBLAS"),
        (HOPPER, 65, torch.bfloat16, "above 64 tokens cuBLAS is as fast"),
        (HOPPER, 1, torch.float32, "not float32"),
        (Card("gfx942"), 1, torch.bfloat16, "not known to be faster on gfx942"),
    ],
)
def test_by_default_it_fuses_only_where_it_pays(card, tokens, dtype, reason):
    backend = RecordingBackend(["fused_linear"], force=False, card=card)
    check(gated, randn(tokens, 32, dtype=dtype), randn(16, 32, dtype=dtype), backend=backend)
    if reason is None:
        assert backend.report.counts == {"fused_linear": 1}
    else:
        assert reason in backend.report.skipped[0].reason
        assert backend.after[0].code == backend.before[0].code


def test_a_dynamic_graph_is_cut_at_the_crossover():
    backend, weight = RecordingBackend(force=False, card=HOPPER), randn(1024, 2048, scale=0.02)
    compiled = torch.compile(F.linear, backend=backend, dynamic=None)
    for tokens in (3, 64, 65, 300):
        x = randn(tokens, 2048)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(x, weight), F.linear(x, weight), atol=0.05, rtol=0.02)
    assert ["fused_linear" in graph.code for graph in backend.after] == [True, False]


def test_the_pattern_says_which_norms_and_layers_are_taken():
    class NoWeightNoBias(FusedLinearPattern):
        def pattern(self, x, weight):
            return linear(optional(named(add_norm(x, None, None), "normed")), weight, bias=None)

    def function(x, gain, bias, *layers):
        unweighted = F.linear(F.rms_norm(x, (32,), eps=1e-6), layers[0])
        return unweighted, F.linear(norm(x * 2, gain), layers[1]), F.linear(x, layers[2], bias)

    inputs = randn(3, 32), randn(32), randn(8), *weights(8, 8, 8)
    backend = check(function, *inputs, passes=[NoWeightNoBias])
    assert sorted("norm" in call.kwargs for call in backend.calls(FUSED)) == [False, True]
