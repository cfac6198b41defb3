"""The decode steps of gated delta nets and of Mamba2: spellings, look-alikes and memory."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.cards.card import HOPPER
from fusion_passes.testing import RecordingBackend
from fusion_patterns.graph.nodes import called_op
from tests.harness import check, randn
from tests.patterns.spellings import norm
from tests.patterns.test_memory import generated

pytestmark = pytest.mark.slow
ops = torch.ops.fusion
PASS = ["linear_attention"]
F32 = torch.float32


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def unit(x, eps=1e-6, dim=-1):
    return x * torch.rsqrt((x * x).sum(dim, keepdim=True) + eps)


def by_matmul(row, state):
    return (row[..., None, :] @ state)[..., 0, :]


def by_padded_bmm(row, state):
    """As Inductor may make it on a GPU."""
    rows = F.pad(row.reshape(16, 1, 4), (0, 0, 0, 7))
    return torch.bmm(rows, state.flatten(0, 1))[:, :-7].view(4, 4, 4)


def times(row, state):
    return (state * row[..., None]).sum(-2)


PARTS = {
    "spread": lambda x: x.repeat_interleave(2, 1),
    "unit_q": unit,
    "unit_k": unit,
    "power": lambda a, log, bias: -log.exp() * F.softplus(a + bias),
    "kept": lambda power: power.exp()[..., None, None],
    "share": torch.sigmoid,
    "recall": lambda k, decayed, state: times(k, decayed),
    "write": lambda k, change: k[..., None] * change[..., None, :],
    "store": lambda state, new: state.copy_(new),
    "read": times,
    "also": lambda old, new: (),
}


def delta_rule(q, k, v, a, b, log, bias, state, **changes):
    """All sizes are alike where they can be, so that a wrong axis would fit."""
    f = PARTS | changes
    q, k = f["unit_q"](f["spread"](wide(q))) / 2, f["unit_k"](f["spread"](wide(k)))
    decayed = wide(state) * f["kept"](f["power"](wide(a), log, bias))
    change = (v - f["recall"](k, decayed, state)) * f["share"](b)[..., None]
    new = decayed + f["write"](k, change)
    others = f["also"](state, new)
    f["store"](state, new)
    return f["read"](q, new).to(v.dtype), *others


def delta_inputs(batch=4, state=F32):
    rows = randn(batch, 2, 4), randn(batch, 2, 4), randn(batch, 4, 4), *randn(2, batch, 4)
    return *rows, *randn(2, 4, dtype=F32), randn(batch, 4, 4, 4, dtype=state)


def arguments(backend, op=ops.gated_recurrence.default):
    """Those of the one call of an in-place op, with each tensor's shape in its place."""
    (call,) = [node for node in backend.after[-1].graph.nodes if called_op(node) is op]
    return torch.fx.map_arg(dict(call.kwargs), lambda node: tuple(node.meta["val"].shape))


def reasons(backend):
    return " | ".join(skip.reason for skip in backend.report.skipped)


WHOLE = {"q": (4, 2, 4), "l2_eps": 1e-6, "scale": 0.5, "log_rates": True, "decay_bias": (4,)}
WHOLE |= {"sigmoid": True, "beta_scale": 1.0, "out_dtype": torch.bfloat16, "transposed": False}
NO_NORM = {"l2_eps": None, "q": (4, 4, 4)}
NO_RATES = {"log_rates": False, "decay_bias": None}
# Other parts, and the arguments of the op that they change.
SPELLINGS = {
    "plain": ({}, {}),
    "matmul": ({"read": by_matmul, "recall": lambda k, new, old: by_matmul(k, new)}, {}),
    "padded": ({"read": by_padded_bmm}, {}),
    "over a root": ({"unit_k": lambda x: x / (x.pow(2).sum(-1, True) + 1e-6).sqrt()}, {}),
    "twice the sigmoid": ({"share": lambda b: 2 * b.sigmoid()}, {"beta_scale": 2.0}),
    "tanh for beta": ({"share": torch.tanh}, {"sigmoid": False}),
    "heads in turns": ({"spread": lambda x: x.repeat(1, 2, 1)}, {"q": (4, 4, 4)}),
    "two epsilons": ({"unit_k": lambda x: unit(x, 0.5)}, NO_NORM),
    "norm over heads": (dict.fromkeys(("unit_q", "unit_k"), lambda x: unit(x, dim=1)), NO_NORM),
    "low threshold": ({"power": lambda a, log, _: -log.exp() * F.softplus(a, 1, 0.5)}, NO_RATES),
    "steep softplus": ({"power": lambda a, log, _: -log.exp() * F.softplus(a, 2)}, NO_RATES),
    "growth": ({"power": lambda a, log, bias: log.exp() * F.softplus(a - 3)}, NO_RATES),
    "rates by row": ({"power": lambda a, log, _: -log[:, None].exp() * F.softplus(a)}, NO_RATES),
    "bias by row": (
        {"power": lambda a, log, bias: -log.exp() * F.softplus(a + bias[:, None])},
        {"decay_bias": None},
    ),
    "gates transposed": ({"share": lambda b: b.t().sigmoid()}, {}),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_and_what_stays_outside_the_op(name):
    parts, differences = SPELLINGS[name]
    backend = check(functools.partial(delta_rule, **parts), *delta_inputs(), passes=PASS)
    found = arguments(backend)
    assert {key: found[key] for key in WHOLE} == WHOLE | differences
    if name in ("tanh for beta", "low threshold"):
        assert reasons(backend).endswith(("that give beta", "that give decay"))
    assert differences or "no form for" not in reasons(backend)


NEAR_MISSES = {
    "recall before the decay": ({"recall": lambda k, new, old: times(k, old)}, "no known spelling"),
    "recall by columns": ({"recall": lambda k, new, old: times(k, new.mT)}, "no known spelling"),
    "write transposed": ({"write": lambda k, x: x[..., None] * k[..., None, :]}, "no known"),
    "another key": ({"write": lambda k, x: k.flip(-1)[..., None] * x[..., None, :]}, "no known"),
    "no exponential": ({"kept": lambda power: power.sigmoid()[..., None, None]}, "no known"),
    "decay by column": ({"kept": lambda power: power.exp()[:, None, None]}, "has other axes"),
    "not stored": ({"store": lambda state, new: None}, "not a graph input that this step updates"),
    "stored halved": ({"store": lambda state, new: state.copy_(new / 2)}, "something other"),
    "stored transposed": ({"store": lambda state, new: state.copy_(new.mT)}, "something other"),
    "new returned": ({"also": lambda old, new: [new]}, "second consumer"),
    "old read": ({"also": lambda old, new: [old.sum(1)]}, "second consumer"),
}


@pytest.mark.oldest
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_look_alikes_of_the_delta_rule(name):
    parts, reason = NEAR_MISSES[name]
    backend = check(functools.partial(delta_rule, **parts), *delta_inputs(), passes=PASS)
    assert not backend.report.counts and reason in reasons(backend)


def test_an_operand_that_is_part_of_the_state():
    def function(q, k, v, *others):
        return delta_rule(q, k, others[-1][..., 0], *others)

    backend = check(function, *delta_inputs(), passes=PASS)
    assert not backend.report.counts and "computed from its state" in reasons(backend)


def test_a_state_that_overlaps_another_input():
    *others, state = delta_inputs()
    others[2], backend = state[..., 0], RecordingBackend(PASS)
    torch.compile(delta_rule, backend=backend)(*others, state)
    assert not backend.report.counts and backend.report.skipped


def mamba2(x, b, c, dt, log, skip, state, step=F.softplus, write=None, passed=lambda x: x):
    b, c = (each.repeat_interleave(2, 1)[:, :, None] for each in (b, c))
    dt = step(wide(dt))[..., None, None]
    new = (
        state * (dt * -log.exp()[:, None, None]).exp() + (write or torch.mul)(dt, b) * x[..., None]
    )
    state.copy_(new)
    return (wide(state) @ wide(c).mT)[..., 0].to(x.dtype) + skip[:, None] * passed(x)


def mamba2_inputs(state=F32):
    rows = randn(4, 4, 4), *randn(2, 4, 2, 4), randn(4, 4)
    return *rows, randn(4, dtype=F32), randn(4), randn(4, 4, 4, 4, dtype=state)


@pytest.mark.parametrize("state", [F32, torch.bfloat16])
@pytest.mark.parametrize("passed", [torch.clone, torch.neg])
def test_mamba2(state, passed):
    backend = check(functools.partial(mamba2, passed=passed), *mamba2_inputs(state), passes=PASS)
    found = arguments(backend)
    assert (found["rule"], found["transposed"], found["k"]) == ("selective", True, (4, 2, 4))
    assert (found["skip"] is not None) == (passed is torch.clone)


@pytest.mark.parametrize(
    "change",
    [{"step": lambda dt: F.softplus(dt).clamp(0.5)}, {"write": lambda dt, b: dt.sqrt() * b}],
)
def test_look_alikes_of_mamba2(change):
    backend = check(functools.partial(mamba2, **change), *mamba2_inputs(), passes=PASS)
    assert not backend.report.counts and "no known spelling" in reasons(backend)


def test_mamba1_is_reported():
    def function(x, dt, a, b, state):
        state.copy_(state * (dt[..., None] * a).exp() + (dt * x)[..., None] * b[:, None])

    inputs = *randn(2, 2, 8), randn(8, 4), randn(2, 4), randn(2, 8, 4)
    assert "as in Mamba 1" in reasons(check(function, *inputs, passes=PASS))


def convolve(x, weight, bias, state, kept=slice(1, None), taken=-1, after=F.silu, **options):
    inputs = torch.cat((state, x), -1)
    state.copy_(inputs[..., kept])
    out = F.conv1d(inputs, weight, bias, groups=weight.shape[0], **options)
    return after(out[..., taken:][..., :1])


def conv_inputs(columns=4, tokens=1, batch=2):
    return randn(batch, tokens, 8).mT, randn(8, 1, 4), randn(8), randn(batch, 8, columns)


@pytest.mark.parametrize(("columns", "after"), [(4, F.silu), (3, F.silu), (5, F.gelu)])
def test_a_convolutions_step(columns, after):
    backend = check(functools.partial(convolve, after=after), *conv_inputs(columns), passes=PASS)
    assert arguments(backend, ops.short_conv.default)["silu"] == (after is F.silu)


@pytest.mark.parametrize(
    ("options", "sizes", "reason"),
    [
        ({"kept": slice(-1)}, {}, "does not become the convolution's latest inputs"),
        ({"kept": slice(-1, None)}, {}, "something other"),
        ({"taken": 0}, {}, "other outputs of the convolution"),
        ({"dilation": 2}, {"columns": 6}, "dilated"),
        ({"kept": slice(2, None)}, {"tokens": 2}, "over several tokens"),
    ],
)
def test_look_alikes_of_a_convolutions_step(options, sizes, reason):
    backend = check(functools.partial(convolve, **options), *conv_inputs(**sizes), passes=PASS)
    assert not backend.report.counts and reason in reasons(backend)


def gate_first(x, gate, weight, groups):
    rows = (wide(x) * F.silu(wide(gate))).unflatten(-1, (groups, -1))
    rows = rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + 1e-5)
    return weight * rows.flatten(-2).to(x.dtype)


@pytest.mark.parametrize(("groups", "weight"), [(1, (32,)), (4, (32,)), (4, (32, 1))])
def test_a_gate_before_the_norm(groups, weight):
    function = functools.partial(gate_first, groups=groups)
    backend = check(function, *randn(2, 32, 32), randn(*weight), passes=PASS)
    (call,) = backend.calls(ops.gated_rms_norm.default)
    assert call.kwargs["gate_first"] and ("weight" in call.kwargs) == (len(weight) == 1)


@pytest.mark.parametrize("force", [False, True])
def test_an_mlp_with_a_norm_after_its_gate_is_left_to_its_linear_layers(force):
    def function(x, gain, gate, up, down):
        return F.linear(norm(F.silu(F.linear(x, gate)) * F.linear(x, up), gain), down)

    backend = RecordingBackend(force=force, card=HOPPER)
    check(function, randn(1, 32), randn(32), *randn(3, 32, 32, scale=0.2), backend=backend)
    assert "linear_attention" not in backend.report.counts and not backend.report.skipped


def test_a_clamped_gate_before_a_norm_is_no_near_miss():
    def function(x, gate, weight):
        return gate_first(x.clamp(-2, 2), gate.clamp(max=2), weight, 1)

    backend = check(function, *randn(2, 3, 32), randn(32), passes=PASS)
    assert not backend.report.counts and not backend.report.skipped


def layer(x, weight, bias, conv_state, *others):
    """Its result is changed in place afterwards, and the state is returned."""
    q, k, v = convolve(x, weight, bias, conv_state)[..., 0].unflatten(1, (8, 4)).split([2, 2, 4], 1)
    (out,) = delta_rule(q, k, v, *others)
    return out.mul_(2), others[-1]


def layer_inputs(batch=4, state=F32):
    conv = randn(batch, 32, 1), randn(32, 1, 4), randn(32), randn(batch, 3, 32).mT
    return *conv, *delta_inputs(batch, state)[3:]


@pytest.mark.parametrize(
    "state",
    [
        pytest.param(F32, marks=pytest.mark.newest),
        pytest.param(torch.bfloat16, marks=pytest.mark.oldest),
    ],
)
def test_inductor_writes_both_states_in_place(state):
    backend, calls = generated(layer, *layer_inputs(state=state))
    assert backend.report.counts == {"linear_attention": 2}
    for op, place in (("short_conv", 2), ("gated_recurrence", 4)):
        (tensors,) = re.findall(rf"{op}.default.at_site\('\w+', \[(.*?)\]", calls)
        name = re.sub(r"reinterpret_tensor\(.*?, \d+\)(?=, [a-z]|$)", "view", tensors).split(", ")[
            place
        ]
        assert name.startswith("arg") and not re.search(rf"_fused\w*(\.run)?\(.*\b{name}\b", calls)


@pytest.mark.oldest
def test_states_that_are_parts_of_one_tensor_are_not_cloned():
    def function(x, weight, bias, first, second):
        return convolve(convolve(x, weight, bias, first), weight, bias, second)

    backend, calls = generated(function, *conv_inputs()[:3], *randn(2, 2, 8, 4))
    assert backend.report.counts == {"linear_attention": 2} and "cpp_fused" not in calls


@pytest.mark.newest
def test_a_batch_of_any_size():
    backend = RecordingBackend(PASS)
    for batch in (2, 7, 3):
        check(layer, *layer_inputs(batch), backend=backend, dynamic=None)
    assert len(backend.after) == 2 and backend.report.counts == {"linear_attention": 4}
    assert arguments(backend)["q"][1:] == (2, 4)


@pytest.mark.oldest
def test_all_sizes_symbolic():
    assert "rule" in arguments(check(delta_rule, *delta_inputs(3), passes=PASS, dynamic=True))


def test_by_default_a_float32_state_of_a_real_size_is_fused():
    rows = randn(1, 2, 128), randn(1, 2, 128), randn(1, 4, 128), *randn(2, 1, 4)
    backend = RecordingBackend(PASS, force=False, card=HOPPER)
    state = randn(1, 4, 128, 128, dtype=F32)
    check(delta_rule, *rows, *randn(2, 4, dtype=F32), state, backend=backend)
    assert arguments(backend)["state"] == (1, 4, 128, 128)


def test_by_default_a_state_of_an_untimed_size_stays():
    backend = RecordingBackend(PASS, force=False, card=HOPPER)
    check(layer, *layer_inputs(), backend=backend)
    assert "short_conv" in backend.after[0].code and "recurrence" not in backend.after[0].code
    assert reasons(backend).count("on states of 128") == 1
