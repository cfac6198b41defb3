import math

import pytest
import torch
import torch.nn.functional as F

from tests.harness import check, randn

FUSED = torch.ops.fusion.gated_activation.default
ROOT = math.sqrt(2 / math.pi)


def clamped_with_offset(g, u):
    g = g.clamp(max=2.0)
    return (u.clamp(-2.0, 2.0) + 1) * (g * torch.sigmoid(1.702 * g))


SPELLINGS = {
    "silu": (lambda g, u: F.silu(g) * u, {}),
    "up first": (lambda g, u: u * F.silu(g), {}),
    "sigmoid": (lambda g, u: g * u * g.sigmoid(), {}),
    "gelu": (lambda g, u: F.gelu(g) * u, {"activation": "gelu"}),
    "tanh": (lambda g, u: F.gelu(g, approximate="tanh") * u, {"activation": "gelu_tanh"}),
    "tanh by hand": (
        lambda g, u: 0.5 * g * (1.0 + torch.tanh(ROOT * (g + 0.044715 * g.pow(3.0)))) * u,
        {"activation": "gelu_tanh"},
    ),
    "clamped": (lambda g, u: F.silu(g.clamp(max=2.0)) * u.clamp(-2.0, 2.0), {"limit": 2.0}),
    "with offset": (clamped_with_offset, {"limit": 2.0, "alpha": 1.702, "up_offset": 1.0}),
    "unequal clamps stay outside": (lambda g, u: F.silu(g.clamp(max=2.0)) * u.clamp(-1, 1), {}),
}


@pytest.mark.parametrize(("spelling", "options"), SPELLINGS.values(), ids=SPELLINGS)
def test_spellings(spelling, options):
    backend = check(spelling, *randn(2, 3, 40, scale=3))
    (call,) = backend.calls(FUSED)
    assert {k: v for k, v in call.kwargs.items() if k not in ("up", "out_dtype")} == options


@pytest.mark.parametrize(
    "halves",
    [
        lambda x: x.chunk(2, -1),
        lambda x: (x[..., 20:], x[..., :20]),
        lambda x: (x[:, ::2], x[:, 1::2]),
    ],
    ids=["chunk", "up first", "interleaved"],
)
def test_packed_halves(halves):
    def function(x):
        gate, up = halves(x)
        return F.silu(gate) * up

    assert check(function, randn(3, 40), dynamic=True).report.counts == {"gated_activation": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda g, u: g.sigmoid() * u,
        lambda g, u: g / (2 + (-g).exp()) * u,
        lambda g, u: 0.5 * g * (1 + torch.tanh(ROOT * (g + 0.05 * g**3))) * u,
        lambda g, u: 0.5 * g * (1 + torch.erf(g)) * u,
        lambda g, u: F.silu(g) / u,
    ],
    ids=["glu", "other constant", "other cubic", "unscaled erf", "division"],
)
def test_look_alikes_are_left_alone(function):
    assert not check(function, *randn(2, 3, 40, dtype=torch.float32)).report.counts


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda g, u: F.silu(g) * u[0], "the gate and the up projection differ in shape"),
        (lambda g, u: ((a := F.silu(g)) * u, a), "the activated gate has a second consumer"),
        (lambda g, u: F.silu(g).half() * u, "it rounds to a lower precision on the way"),
    ],
)
def test_near_misses(function, reason):
    backend = check(function, *randn(2, 3, 40, dtype=torch.float32))
    assert (backend.report.counts, backend.reasons) == ({}, {("gated_activation", reason)})
