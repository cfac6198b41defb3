"""LayerNorm, a norm before the add, an activation with no gate, and a constant factor."""

import pytest
import torch
import torch.nn.functional as F

import fusion_passes
from fusion_kernels.cards.card import HOPPER
from fusion_passes.testing import RecordingBackend
from tests.harness import DEVICE, check, parameter, randn
from tests.patterns.mutations import negate_
from tests.patterns.quant_spellings import check as check_quantised
from tests.patterns.quant_spellings import dequantised_linear
from tests.patterns.spellings import norm, unit, wide

FUSED = torch.ops.fusion.fused_linear.default


def weights(*widths):
    return [parameter(randn(n, 32, scale=32**-0.5)) for n in widths]


def fused(function, *inputs, **options):
    """The options of each fused op, and the names of the other ops that compute anything."""
    backend = check(function, *inputs, passes=["fused_linear"], **options)
    calls = backend.calls(FUSED)
    assert backend.report.counts == {"fused_linear": len(calls)}
    ops = [n.target for n in backend.after[-1].graph.nodes if hasattr(n.target, "is_view")]
    left = {op.__name__.split(".")[0] for op in ops if op is not FUSED and not op.is_view}
    return [call.kwargs for call in calls], left - {"sym_size"}


def spelled_out(x, gain, shift):
    x, dtype = wide(x), x.dtype
    mean = x.mean(-1, keepdim=True)
    variance = (x - mean).pow(2).mean(-1, keepdim=True)
    return (wide(gain) * ((x - mean) * torch.rsqrt(variance + 0.1))).to(dtype)


def over_the_root(x, gain, shift):
    variance, mean = torch.var_mean(wide(x), -1, correction=0, keepdim=True)
    return ((wide(x) - mean) / (variance + 0.1).sqrt()).to(x.dtype) * gain + shift


LAYER_NORMS = {
    "plain": lambda x, gain, shift: F.layer_norm(x, (32,), gain, shift, 0.1),
    "bare": lambda x, gain, shift: F.layer_norm(x, (32,), eps=0.1),
    "one plus": lambda x, gain, shift: F.layer_norm(x, (32,), gain + 1, shift, 0.1),
    "spelled out": spelled_out,
    "over the root": over_the_root,
    "as an RMSNorm": lambda x, gain, shift: norm(x - x.mean(-1, keepdim=True), gain, 0.1) + shift,
}


@pytest.mark.parametrize("spelling", LAYER_NORMS)
def test_layer_norm(spelling):
    def function(x, gain, shift, weight):
        return F.linear(LAYER_NORMS[spelling](x, gain, shift), weight)

    (options,), left = fused(function, randn(1, 3, 32) + 1, randn(32), randn(32), *weights(8))
    assert options["norm_centre"] and options["eps"] == 0.1 and not left


def other_mean(x, other):
    variance, _ = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - other.mean(-1, keepdim=True)) * (variance + 0.1).rsqrt()


def moments(dim=-1, correction=0):
    def function(x, other):
        variance, mean = torch.var_mean(x, dim, correction=correction, keepdim=True)
        return (x - mean) * (variance + 0.1).rsqrt()

    return function


@pytest.mark.parametrize(
    "alike",
    [other_mean, moments(correction=1), moments(dim=0), lambda x, _: F.layer_norm(x, (32, 32))],
    ids=["another mean", "Bessel's correction", "over tokens", "over two axes"],
)
def test_what_only_looks_like_layer_norm_stays(alike):
    x, other = randn(2, 32, 32, dtype=torch.float32)
    (options,), _ = fused(lambda x, y, w: F.linear(alike(x, y), w), x, other, x[:8].clone())
    assert "norm" not in options


def test_parallel_blocks_each_take_their_shared_norm():
    def function(x, gain, shift, *layers):
        normed = F.layer_norm(x, (32,), gain, shift)
        return [F.linear(normed, weight) for weight in layers]

    calls, left = fused(function, randn(1, 32), randn(32), randn(32), *weights(8, 4, 4, 16))
    assert [options["norm_centre"] for options in calls] == [True, True]
    assert left <= {"clone"}


def test_a_layer_norm_that_is_needed_anyway_stays():
    def function(x, weight):
        return F.linear(normed := F.layer_norm(x, (32,)), weight), normed

    (options,), _ = fused(function, randn(3, 32), *weights(8))
    assert "norm" not in options


def test_a_layer_norm_that_is_also_the_layers_residual_is_not_computed_twice():
    def function(x, weight):
        return F.linear(normed := F.layer_norm(x, (32,)), weight) + normed

    (options,), _ = fused(function, randn(3, 32), *weights(32))
    assert "residual" in options and "norm" not in options


def test_a_gain_that_is_no_parameter_is_not_read_early():
    def function(x, gain, weight):
        return F.linear(F.layer_norm(x, (32,), gain), weight)

    for gain, is_early in ((randn(32), False), (parameter(randn(32)), True)):
        (options,), _ = fused(function, randn(1, 32), gain, *weights(8))
        assert options.get("constant_weights", False) == is_early


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("norm_again", [False, True])
def test_a_norm_before_the_add(norm_again, dynamic):
    def function(x, residual, first, second, weight):
        total = residual + (unit(x, 0.3) * (1 + wide(first))).to(x.dtype)
        return F.linear(norm(total, second) if norm_again else total, weight), total

    inputs = randn(1, 3, 32), randn(1, 3, 32), parameter(randn(32)), parameter(randn(32))
    (options,), left = fused(function, *inputs, *weights(8), dynamic=dynamic)
    assert (options["x_eps"], options["x_weight_offset"]) == (0.3, 1)
    assert options.get("norm", False) == norm_again and not left


def test_a_sum_that_is_also_the_layers_residual_stays_outside():
    def function(x, residual, gain, weight):
        total = residual + norm(x, gain)
        return total + F.linear(total, weight)

    (options,), _ = fused(function, randn(3, 32), randn(3, 32), randn(32), *weights(32))
    assert "residual" in options and "x_eps" not in options


@pytest.mark.parametrize(
    ("dtype", "reason"), [(torch.bfloat16, "is also added"), (torch.float32, "changes the dtype")]
)
def test_force_is_not_offered_for_a_sum_that_it_would_not_take(dtype, reason):
    def function(x, residual, gain, weight):
        total = residual + norm(x, gain).to(residual.dtype)
        out = F.linear(total, weight)
        return out + total if dtype == torch.bfloat16 else out

    inputs = randn(1, 32, dtype=dtype), randn(1, 32), randn(32, dtype=dtype), *weights(32)
    backend = RecordingBackend(["fused_linear"], force=False, card=HOPPER)
    (skip,) = check(function, *inputs, backend=backend).report.skipped
    assert reason in skip.reason


def new_gelu(x):
    return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)))


ACTIVATIONS = [
    (F.gelu, "gelu"),
    (new_gelu, "gelu_tanh"),
    (F.silu, "silu"),
    (lambda x: x * torch.sigmoid(1.702 * x), "silu"),
    (F.relu, "relu"),
    (lambda x: F.relu(x).square(), "relu_squared"),
    (lambda x: (wide(x).relu() ** 2).to(x.dtype), "relu_squared"),
    (torch.sigmoid, None),
    (torch.tanh, None),
    (lambda x: F.relu(x) + x, None),
]


@pytest.mark.parametrize(("activation", "name"), ACTIVATIONS)
def test_an_activation_with_no_gate(activation, name):
    def function(x, weight, bias):
        return activation(F.linear(x, weight, bias))

    (options,), left = fused(function, randn(1, 3, 32), *weights(8), randn(8))
    assert options.get("activation") == name and bool(left) == (name is None)


def test_one_siblings_activation_is_not_given_to_the_other():
    def function(x, first, second):
        return F.relu(F.linear(x, first)) * 2, F.linear(x, second)

    (options,), left = fused(function, randn(3, 32), *weights(8, 8))
    assert options == {"constant_weights": True} and {"relu", "mul"} <= left


@pytest.mark.parametrize(
    ("after", "scale", "left"),
    [
        (lambda x: x * 0.22, 0.22, set()),
        (lambda x: -(x / 8) * 2, -0.25, set()),
        (lambda x: F.relu(x) * 3, 3, set()),
        (lambda x: F.relu(x * -3), -3, {"relu"}),
        (lambda x: 2 / x, None, {"reciprocal", "mul"}),
        (lambda x: (x * 2, x), None, {"mul"}),
    ],
)
def test_a_constant_factor(after, scale, left):
    (options,), found = fused(lambda x, w: after(F.linear(x, w)), randn(3, 32), *weights(8))
    assert (options.get("out_scale"), found) == (scale, left)


def test_nothing_is_applied_before_a_residual_that_came_first():
    def function(x, weight):
        return F.relu(F.linear(x, weight) + x), (F.linear(x * 3, weight) + x) * 2

    calls, _ = fused(function, randn(3, 32), *weights(32))
    assert [sorted(options) for options in calls] == [["constant_weights", "residual"]] * 2


def test_an_eight_bit_layer_takes_the_same_epilogue():
    def function(x, weight, scales):
        return F.relu(dequantised_linear(x, weight, scales)).square() * 0.5

    weight = torch.randint(-127, 128, (8, 32), dtype=torch.int8, device=DEVICE)
    backend = check_quantised(function, randn(3, 32), weight, torch.rand(8, 1, device=DEVICE) / 99)
    (call,) = backend.calls(torch.ops.fusion.quant_matmul.default)
    assert (call.kwargs["activation"], call.kwargs["out_scale"]) == ("relu_squared", 0.5)


def block(x, residual, first, gain, shift, up, down):
    total = residual + norm(x, first)
    return F.linear(
        F.gelu(F.linear(F.layer_norm(total, (32,), gain, shift), up)), down
    ) * 0.2, total


def block_inputs():
    return randn(1, 32), randn(1, 32), randn(32), randn(32), randn(32), *weights(32, 32)


def test_they_are_fused_by_default():
    backends = [RecordingBackend(["fused_linear"], force, HOPPER) for force in (False, True)]
    for backend in backends:
        torch.compiler.reset()
        check(block, *block_inputs(), backend=backend)
    assert backends[0].after[0].code == backends[1].after[0].code and not backends[0].reasons


@pytest.mark.slow
def test_results_may_be_changed_in_place_in_inductors_code():
    def function(x, *others):
        out, total = block(x, *others)
        negate_(out[:, 3:9]), negate_(total[:, ::2]), x.mul_(2)
        return out + total

    backend = check(function, *block_inputs(), backend=fusion_passes.backend(force=True))
    assert backend.report.counts["fused_linear"] == 2
