"""RoPE in other directions, precisions and number systems, and the reasons for what is left."""

import pytest
import torch

import fusion_passes
from fusion_passes.testing import RecordingBackend, assert_same_results
from fusion_patterns.graph.layout import storage_owner
from tests.harness import check, indices, randn
from tests.patterns.spellings import (
    as_complex,
    norm,
    rope,
    rope_by_pairs,
    rope_complex,
    rope_interleaved_by_pairs,
    unit,
    wide,
)

aten, ops = torch.ops.aten, torch.ops.fusion
ARITHMETIC = (
    aten.mul.Tensor,
    aten.cat.default,
    aten.neg.default,
    torch.ops.prims.convert_element_type.default,
)


def inputs(angles=8, tokens=5, dtype=torch.float32):
    """q, k, cos and sin."""
    cos, sin = (randn(tokens, 1, angles, dtype=dtype) for _ in range(2))
    return randn(tokens, 4, 16), randn(tokens, 2, 16), cos, sin


def on_both(turn):
    return lambda q, k, *rest: (turn(q, *rest), turn(k, *rest))


def each_of(turns, angles):
    """One graph with a layer for each spelling, since compiling is what takes the time."""
    given = [inputs(angles(name)) for name in turns]

    def function(*layers):
        return [on_both(turn)(*layer) for turn, layer in zip(turns.values(), layers, strict=True)]

    return function, given


def fused(backend, count, leaves=()):
    """The options of each op. They have left no arithmetic behind but `leaves`."""
    assert (backend.report.counts, backend.reasons) == ({"qk_norm_rope": count}, set())
    assert [target for target in ARITHMETIC if backend.calls(target)] == list(leaves)
    return [call.kwargs for call in backend.calls(ops.qk_norm_rope.default)]


def halves(formula):
    return lambda x, c, s: torch.cat(formula(*x.chunk(2, -1), c, s), -1).to(x.dtype)


def pairs(formula):
    def turn(x, c, s):
        return torch.stack(formula(x[..., ::2], x[..., 1::2], c, s), -1).flatten(-2).to(x.dtype)

    return turn


def with_partner(join, swap, sign):
    def turn(x, c, s):
        partner = join(lambda a, b, *_: swap(a, b))(x, c, s)
        return (x * c + partner * s if sign > 0 else x * c - partner * s).to(x.dtype)

    return turn


@pytest.mark.oldest
@pytest.mark.parametrize("join", [halves, pairs])
def test_the_direction_is_read_from_every_sign(join):
    turns = {
        "back by pairs": join(lambda a, b, c, s: (a * c + b * s, b * c - a * s)),
        "back by pairs, sin negated": join(lambda a, b, c, s: (a * c - b * -s, b * c + a * -s)),
        "back by pairs, a negated": join(lambda a, b, c, s: (b * s + c * a, -a * s + b * c)),
        "back, swapped otherwise": with_partner(join, lambda a, b: (b, -a), 1),
        "back, subtracted": with_partner(join, lambda a, b: (-b, a), -1),
        "forth, both": with_partner(join, lambda a, b: (b, -a), -1),
    }
    function, given = each_of(turns, lambda name: 8 if "pairs" in name else 16)
    options = fused(check(function, *given), len(turns))
    assert sum("inverse" in each for each in options) == len(turns) - 1


def rotate_half(x):
    return torch.cat((-x[..., 8:], x[..., :8]), -1)


def halves_narrowed(x, c, s):
    a, b = wide(x).chunk(2, -1)
    return torch.cat(((a * c - b * s).to(x.dtype), (b * c + a * s).to(x.dtype)), -1)


def narrowed_before_flattening(x, c, s):
    a, b = wide(x.unflatten(-1, (-1, 2))).unbind(-1)
    return torch.stack((a * c - b * s, b * c + a * s), -1).to(x.dtype).flatten(-2)


def partial(x, c, s):
    turned = rope(wide(x)[..., :8], c, s).to(x.dtype)
    return torch.cat((turned, wide(x)[..., 8:].to(x.dtype)), -1)


def test_float32_with_the_casts_in_any_place():
    turns = {
        "whole": lambda x, c, s: rope(wide(x), c, s).to(x.dtype),
        "whole, promoted": lambda x, c, s: rope(x, c, s).to(x.dtype),
        "whole, each term": lambda x, c, s: (
            (wide(x) * c).to(x.dtype) + (wide(rotate_half(x)) * s).to(x.dtype)
        ),
        "whole, around views": lambda x, c, s: (
            rope(wide(x).transpose(0, 1), c[:, 0], s[:, 0]).transpose(0, 1).to(x.dtype)
        ),
        "halves": halves_narrowed,
        "pairs": narrowed_before_flattening,
        "pairs, then rows": lambda x, c, s: (
            rope_interleaved_by_pairs(wide(x), c, s).flatten(1).to(x.dtype)
        ),
        "partial": partial,
    }
    function, given = each_of(turns, lambda name: 16 if "whole" in name else 8)
    options = fused(check(function, *given), len(turns))
    assert {each["out_dtype"] for each in options} == {torch.bfloat16}


@pytest.mark.parametrize("spans", ["head", "all_heads"])
def test_float32_with_a_norm(spans):
    def normed(x, weight):
        if spans == "head":
            return wide((unit(x) * weight[:16]).transpose(0, 1).to(x.dtype)).transpose(0, 1)
        return wide(norm(x.flatten(1), weight)).unflatten(1, (-1, 16))

    def function(q, k, cos, sin, weights):
        return [
            rope(normed(x, w), cos, sin).to(x.dtype) for x, w in zip((q, k), weights, strict=True)
        ]

    (options,) = fused(check(function, *inputs(16), (randn(64), randn(32))), 1)
    assert options["norm"] == spans


@pytest.mark.oldest
def test_a_deliberate_rounding_after_the_norm_stays():
    function = on_both(lambda x, c, s: rope(unit(x).half(), c, s))
    q, k, *angles = inputs(16)
    (call,) = check(function, q.float(), k.float(), *angles).calls(ops.qk_norm_rope.default)
    assert "norm" not in call.kwargs


def test_q_and_k_may_end_in_different_dtypes():
    def function(q, k, cos, sin):
        return rope(q, cos, sin).to(q.dtype), rope(k, cos, sin)

    (options,) = fused(check(function, *inputs(16)), 1)
    assert (options["out_dtype"], options["k_dtype"]) == (torch.bfloat16, torch.float32)


def complex_halves(x, turns):
    turned = torch.complex(*wide(x).chunk(2, -1)) * turns
    return torch.cat((turned.real, turned.imag), -1).to(x.dtype)


def by_dtype_views(x, turns):
    return (wide(x).view(turns.dtype) * turns).view(wide(x).dtype).to(x.dtype)


def complex_layers(layers):
    ways = (
        lambda x, c, s: rope_complex(x, torch.polar(c.abs(), s)),
        lambda x, c, s: rope_complex(x, c + 1j * s),
        lambda x, c, s: rope_complex(x, torch.complex(c, s)[:, 0].conj()[:, None]),
        lambda x, c, s: rope_complex(unit(x).to(x.dtype), torch.complex(c, s)).flatten(1),
        lambda x, c, s: complex_halves(x, torch.complex(c, s)),
        lambda x, c, s: by_dtype_views(x, torch.complex(c, s)),
    )
    return [on_both(turn)(*layer) for turn, layer in zip(ways, layers, strict=True)]


@pytest.mark.oldest
def test_complex_numbers():
    backend = check(complex_layers, [inputs() for _ in range(6)])
    assert (backend.report.counts, backend.reasons) == ({"qk_norm_rope": 6}, set())
    options = [call.kwargs for call in backend.calls(ops.qk_norm_rope.default)]
    counts = [sum(name in each for each in options) for name in ("inverse", "interleaved", "norm")]
    assert counts == [1, 5, 1]


def looked_up(q, k, table, positions):
    table = table if table.is_complex() else torch.view_as_complex(table)
    return [rope_complex(x, table[positions][:, None]) for x in (q, k)]


@pytest.mark.parametrize("is_complex", [False, True])
def test_a_complex_table_is_read_in_place(is_complex):
    table = randn(9, 8, 2, dtype=torch.float32)
    table = torch.view_as_complex(table).clone() if is_complex else table
    q, k = randn(3, 4, 16), randn(3, 1, 16)  # k is as large as its angles.
    backend = RecordingBackend()
    with torch.no_grad():
        got = torch.compile(looked_up, backend=backend)(
            q, k, table, positions := indices([8, 0, -2])
        )
    torch.testing.assert_close(got, looked_up(q, k, table, positions))
    assert fused(backend, 1)[0]["check_indices"]
    assert storage_owner(backend.calls(ops.qk_norm_rope.default)[0].args[2]).op == "placeholder"


@pytest.mark.newest
@pytest.mark.slow
def test_complex_numbers_through_inductor():
    def function(layers, *arguments):
        return complex_layers(layers), looked_up(*arguments)

    table = randn(9, 8, 2, dtype=torch.float32)
    arguments = [inputs() for _ in range(6)], *inputs()[:2], table, indices([8, 0, -2, 3, 3])
    backend = assert_same_results(function, *arguments, backend=fusion_passes.backend(force=True))
    assert backend.report.counts == {"qk_norm_rope": 7}


@pytest.mark.newest
def test_symbolic_sizes():
    def function(q, k, cos, sin):
        back = halves(lambda a, b, c, s: (a * c + b * s, b * c - a * s))
        q, k = on_both(back)(q, k, cos, sin)
        q, k = on_both(halves_narrowed)(q + k[:, :1], k + q[:, :1], cos, sin)
        return on_both(rope_complex)(q + k[:, :1], k + q[:, :1], torch.complex(cos, sin))

    backend = check(function, *inputs(), dynamic=True)
    check(function, *inputs(tokens=7), backend=backend, dynamic=True)
    assert backend.report.counts == {"qk_norm_rope": 3}, str(backend.report)


def test_angles_computed_at_each_use():
    def turn(x, angles, _):
        a, b = x.chunk(2, -1)
        turned = a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()
        return torch.cat(turned, -1).to(x.dtype)

    backend = check(on_both(turn), *inputs())
    assert len(fused(backend, 1)) == len(backend.calls(aten.cos.default)) == 1


def test_random_angles_are_not_taken_for_each_other():
    backend = RecordingBackend()
    function = on_both(lambda x, c, s: rope(x, c, s + torch.rand_like(s)))
    torch.compile(function, backend=backend)(*inputs(16))
    assert backend.reasons == {("qk_norm_rope", "q and k have different cos and sin")}


@pytest.mark.newest
@pytest.mark.parametrize("ending", ["static cache", "latent"])
def test_later_passes_take_these_rotations(ending):
    def cached(q, k, cos, sin, v, keys, values, slots):
        q, k = on_both(rope_complex)(q, k, torch.complex(cos, sin).conj())
        keys[:, :, slots], values[:, :, slots] = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
        return q

    def latent(q, down, cos, sin, weight):
        turn = lambda x: rope_complex(x, torch.complex(cos, sin).conj())  # noqa: E731
        q = torch.cat((q[..., :8], turn(q[..., 8:])), -1)
        return q, norm(down[:, :32], weight), turn(down[:, None, 32:])

    if ending == "latent":
        backend = check(latent, randn(5, 4, 24), randn(5, 48), *inputs()[2:], randn(32))
        assert backend.calls(ops.mla_rope.default)[0].kwargs["inverse"]
    else:
        caches = [randn(1, 2, 9, 16) for _ in "kv"]
        backend = check(cached, *inputs(), randn(5, 2, 16), *caches, indices([4, 2, 0, 1, 8]))
        assert backend.report.counts == {"qk_norm_rope": 1, "rope_kv_cache": 1}


@pytest.mark.oldest
def test_look_alikes_are_left():
    turns = {
        "reflection": halves(lambda a, b, c, s: (a * c + b * s, a * s - b * c)),
        "shear": halves(lambda a, b, c, s: (a * c + b * s, b * c + a * s)),
        "two angles": halves(lambda a, b, c, s: (a * c - b * s, b * s + a * s)),
        "real factor": lambda x, c, s: torch.view_as_real(as_complex(x) * c),
        "complex sum": lambda x, c, s: torch.view_as_real(as_complex(x) + torch.complex(c, s)),
        "whole, token shift": lambda x, c, s: x * c + torch.cat((x[:1], x[:-1])) * s,
    }
    function, given = each_of(turns, lambda name: 16 if "whole" in name else 8)
    backend = check(function, *given)
    assert not backend.report.counts
    # A reflection is a rotation whose halves are joined in the other order.
    assert all("joined again" in reason for _, reason in backend.reasons)


def written_by_halves(x, c, s):
    out, (a, b) = torch.empty_like(x), x.chunk(2, -1)
    out[..., :8], out[..., 8:] = a * c - b * s, b * c + a * s
    return out


def rotate_quarter(x):
    return torch.cat((-x[..., 4:8], x[..., :4]), -1)


def forth_and_back(q, k, c, s):
    return rope_by_pairs(q, c, s), rope_by_pairs(k, c, -s)


REASONS = {
    "float64": on_both(lambda x, c, s: rope_by_pairs(x.double(), c, s)),
    "a factor besides": on_both(lambda x, c, s: x[..., :8] * c * s + rotate_quarter(x) * s * s),
    "a value for each pair": on_both(lambda x, c, s: rope(x, c[..., :1], s[..., :1])),
    "rounded to another dtype": on_both(
        lambda x, c, s: (x[..., :8] * c).half() + rotate_quarter(x) * s
    ),
    "not swapped by one cat": on_both(lambda x, c, s: x[..., :8] * c + x[..., :8].roll(4, -1) * s),
    "joined again": on_both(written_by_halves),
    "opposite directions": forth_and_back,
    "different cos and sin": lambda q, k, c, s: (rope_by_pairs(q, c, s), rope_by_pairs(k, s, c)),
    "in halves, the other in": lambda q, k, c, s: (
        rope_by_pairs(q, c, s),
        rope_interleaved_by_pairs(k, c, s),
    ),
    "straight into a complex product": on_both(
        lambda x, c, s: (as_complex(x) * torch.complex(c, s)).abs()
    ),
}


@pytest.mark.oldest
@pytest.mark.parametrize("reason", REASONS)
def test_a_rotation_that_is_left_has_its_reason(reason):
    backend = check(REASONS[reason], *inputs())
    assert not backend.report.counts
    assert [reason in text for _, text in backend.reasons] == [True], backend.reasons


@pytest.mark.oldest
def test_a_partner_that_is_not_read_is_named():
    backend = check(lambda q, k, *a: (rope_by_pairs(q, *a), written_by_halves(k, *a)), *inputs())
    assert any("other tensor that this cos multiplies" in text for _, text in backend.reasons)


def test_one_product_is_not_read_as_both_terms():
    def turn(x, c, s):
        a, b = x.chunk(2, -1)
        return torch.cat((a * b + c * s, b * b - a * a), -1)

    def function(q, c, s):
        return turn(q, c, s), turn(q, s, c + 1)

    assert not check(function, randn(5, 2, 16), *randn(2, 5, 2, 8)).report.counts
