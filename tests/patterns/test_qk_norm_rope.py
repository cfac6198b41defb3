import pytest
import torch

from fusion_passes.testing import RecordingBackend
from tests.harness import check, indices, randn
from tests.patterns import spellings
from tests.patterns.spellings import norm, rope, rope_by_pairs, unit

FUSED = torch.ops.fusion.qk_norm_rope.default
aten = torch.ops.aten


def inputs(tokens=5, head_dim=16, angles=None):
    """q, k, their norms' weights, cos and sin."""
    q, k = randn(tokens, 4, head_dim), randn(tokens, 2, head_dim)
    return q, k, *randn(2, head_dim), *randn(2, tokens, 1, angles or head_dim)


def on_both(function):
    return lambda q, k, qw, kw, *rest: (function(q, qw, *rest), function(k, kw, *rest))


def fused_whole(backend):
    """The arguments of the one fused op, which must have left no arithmetic behind."""
    assert backend.report.counts == {"qk_norm_rope": 1}, str(backend.report)
    for target in (
        aten.mul.Tensor,
        aten.cat.default,
        aten.index.Tensor,
        aten.slice_scatter.default,
    ):
        assert not backend.calls(target)
    return backend.calls(FUSED)[0].kwargs


@pytest.mark.parametrize(
    "name", ["rope", "rope_by_pairs", "rope_interleaved", "rope_interleaved_by_pairs"]
)
@pytest.mark.parametrize("rotary", [16, 8])
def test_spellings_whole_and_partial(name, rotary):
    turn = getattr(spellings, name)

    def function(x, weight, cos, sin):
        x = norm(x, weight)
        return torch.cat((turn(x[..., :rotary], cos, sin), x[..., rotary:]), -1)

    angles = rotary // 2 if name.endswith("pairs") else rotary
    options = fused_whole(check(on_both(function), *inputs(angles=angles)))
    assert (options["rotary_dim"], "interleaved" in options) == (rotary, "interleaved" in name)


def test_partial_rotation_in_place():
    def function(x, weight, cos, sin):
        x = norm(x, weight)
        x[..., :8] = rope(x[..., :8], cos, sin)
        return x

    assert fused_whole(check(on_both(function), *inputs(angles=8)))["rotary_dim"] == 8


@pytest.mark.parametrize(
    "to_heads",
    [
        lambda x: x.view(x.shape[0], -1, 16),
        lambda x: x.reshape(-1, x.shape[1] // 16, 16),
        lambda x: x.unflatten(dim=-1, sizes=(-1, 16)),
    ],
    ids=["view", "reshape", "unflatten"],
)
def test_three_identical_splits_of_a_strided_projection(to_heads):
    def function(big, q_weight, k_weight, cos, sin):
        q, k, v = (to_heads(big[:, :128].split([64, 32, 32], -1)[i]) for i in range(3))
        return rope(norm(q, q_weight), cos, sin), rope(norm(k, k_weight), cos, sin), v + 1

    fused_whole(check(function, randn(5, 176), *inputs()[2:]))


def test_one_dynamic_graph_serves_every_token_count():
    function, backend = (
        on_both(lambda x, w, cos, sin: rope(norm(x, w), cos, sin)),
        RecordingBackend(),
    )
    for tokens in (7, 2, 129, 1):
        check(function, *inputs(tokens), backend=backend, dynamic=None)
    assert backend.report.counts == {"qk_norm_rope": len(backend.after)}
    assert len(backend.after) == 3  # The first count, any count, and Dynamo's special case of 1.


@pytest.mark.parametrize("turn", [rope, spellings.rope_interleaved, rope_by_pairs])
def test_symbolic_head_sizes_do_not_block_a_match(turn):
    function, backend = (
        on_both(lambda x, w, cos, sin: turn(norm(x, w), cos, sin)),
        RecordingBackend(),
    )
    for tokens in (7, 3, 129):
        arguments = inputs(tokens, angles=8 if turn is rope_by_pairs else 16)
        check(function, *arguments, backend=backend, dynamic=True)
    fused_whole(backend)


def test_sizes_and_epsilons_mixed_in_one_graph():
    settings = [(80, 1e-5), (96, 1e-6), (256, 3e-7), (512, 1e-6)]

    def function(*layers):
        return [
            (rope(norm(q * 1e-4, qw, eps), cos, sin), rope(norm(k * 1e-4, kw, eps), cos, sin))
            for (q, k, qw, kw, cos, sin), (_, eps) in zip(layers, settings, strict=True)
        ]

    backend = check(function, *(inputs(2, head_dim) for head_dim, _ in settings))
    assert backend.report.counts == {"qk_norm_rope": 4}


def test_a_bias_an_offset_and_a_float32_weight():
    def function(x, weight, cos, sin):
        return rope((unit(x) * (1 + weight) + weight).to(x.dtype), cos, sin)

    q, k, q_weight, k_weight, *angles = inputs()
    options = fused_whole(
        check(on_both(function), q, k, q_weight.float(), k_weight.float(), *angles)
    )
    assert options["weight_offset"] == 1 and {"q_bias", "k_bias"} <= options.keys()


def test_a_norm_across_heads_before_a_transpose():
    def function(x, weight, cos, sin):
        return rope(norm(x, weight).unflatten(-1, (-1, 16)).transpose(1, 2), cos, sin)

    arguments = randn(2, 3, 48), randn(2, 3, 16), randn(48), randn(16), *randn(2, 2, 1, 3, 16)
    assert fused_whole(check(on_both(function), *arguments))["norm"] == "all_heads"


def sectioned(x):
    return torch.cat([part[row] for row, part in enumerate(x.split([4, 2, 2], -1))], -1)


def interleaved_by_writes(x):
    picked = x[0].clone()
    picked[..., 1:6:3], picked[..., 2:6:3] = x[1, ..., 1:6:3], x[2, ..., 2:6:3]
    return picked


def interleaved_by_masks(x):
    pair = torch.arange(8, device=x.device)
    picked = torch.where((pair % 3 == 1) & (pair < 6), x[1], x[0])
    return torch.where((pair % 3 == 2) & (pair < 6), x[2], picked)


@pytest.mark.parametrize("pick", [None, sectioned, interleaved_by_writes, interleaved_by_masks])
def test_a_table_and_positions(pick):
    def function(q, k, table, positions):
        cos, sin = (half if pick is None else pick(half) for half in table[positions].chunk(2, -1))
        return [rope_by_pairs(x, cos[:, None], sin[:, None]) for x in (q, k)]

    positions = indices([[3, 1, 4, -1, 5], [9, 2, 6, 5, 3], [5, 8, 9, 7, 0]])
    backend = check(function, *inputs()[:2], randn(12, 16), positions if pick else positions[0])
    options = fused_whole(backend)
    assert options.get("mrope_section") == (pick and [4, 2, 2])
    assert ("mrope_interleaved" in options) == (pick not in (None, sectioned))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, c, s: x * c + torch.cat((-x[..., 8:], -x[..., :8]), -1) * s,
        lambda x, c, s: x * c + torch.cat((-x[..., :8], x[..., 8:]), -1) * s,
        lambda x, c, s: torch.cat((-x[..., 8:], x[..., :8]), -1) * s - x * c,
        lambda x, c, s: x.flip(1) * c + torch.cat((-x[..., 8:], x[..., :8]), -1) * s,
        lambda x, c, s: torch.add(x * c, torch.cat((-x[..., 8:], x[..., :8]), -1) * s, alpha=2),
        lambda x, c, s: x * c + torch.cat((-x[..., 4:], x[..., :4]), -1) * s,
    ],
    ids=["sign", "unswapped", "minus", "other tensor", "alpha", "unequal halves"],
)
def test_look_alikes_are_left_alone(function):
    assert not check(on_both(lambda x, w, *angles: function(x, *angles)), *inputs()).report.counts


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda q, k, qw, kw, *a: (rope(n := norm(q, qw), *a), rope(norm(k, kw), *a), n + 1),
            "normalised q has a second consumer, aten.add",
        ),
        (
            lambda q, k, qw, kw, *a: (rope(norm(q, qw), *a), rope(k, *a)),
            "only one of q and k is normalised",
        ),
        (
            lambda q, k, qw, kw, *a: (rope(norm(q, qw, 0.5), *a), rope(norm(k, kw), *a)),
            "q's norm has eps 0.5 but k's has 1e-06",
        ),
        (
            lambda q, k, qw, kw, *a: rope(rope(q, *a), *a),
            "a tensor is rotated with no second one that is independent of it, as k is of q",
        ),
        (
            on_both(lambda x, w, *a: rope(norm(x.view(5, -1, 8), w[:8]).view(x.shape), *a)),
            "the norm spans neither one head nor all heads",
        ),
    ],
)
def test_near_misses(function, reason):
    backend = check(function, *inputs())
    assert (backend.report.counts, backend.reasons) == ({}, {("qk_norm_rope", reason)})
