import pytest
import torch
import torch.nn.functional as F

from tests.harness import check, indices, randn
from tests.patterns.spellings import norm

pytestmark = pytest.mark.slow
ops = torch.ops.fusion


def by_pairs(x, cos, sin):
    partner = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * cos + partner * sin


def prologue(q, down, weight, table, positions, key=slice(32, 40), rotated=slice(16, 24)):
    """With pairs, a table and a write into q, as serving code has it."""
    cos, sin = (x.repeat_interleave(2, -1)[:, None] for x in table[positions].chunk(2, -1))
    q = q.clone()
    q[..., rotated] = by_pairs(q[..., rotated], cos, sin)
    return q, norm(down[:, :32], weight), by_pairs(down[:, None, key], cos, sin)


def inputs(tokens=3):
    return randn(tokens, 4, 24), randn(tokens, 48), randn(32), randn(9, 8), indices(range(tokens))


def test_a_table_is_looked_up_by_the_kernel():
    backend = check(prologue, *inputs(), passes=["mla"])
    (call,) = backend.calls(ops.mla_rope.default)
    assert call.kwargs["interleaved"] and "positions" in call.kwargs


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"key": slice(40, 48)}, None), ({"rotated": slice(8, 16)}, "do not go back to the end")],
)
def test_look_alikes_are_left_to_the_general_passes(change, reason):
    backend = check(lambda *xs: prologue(*xs, **change), *inputs(), passes=["mla", "qk_norm_rope"])
    assert backend.report.counts == {"qk_norm_rope": 1}
    assert [reason in skip.reason for skip in backend.report.skipped] == [True] * bool(reason)


def attention(q, latent, k_rope, weight, bias=None, order=(0, 2, 1, 3), swapped=False, keeps=False):
    both = F.linear(latent, weight, bias).unflatten(2, (4, 32)).permute(order)
    k, v = both.chunk(2, -1)[:: -1 if swapped else 1]
    k = torch.cat((k, k_rope.expand(-1, 4, -1, -1)), -1)
    out = (q @ k.mT * 0.2).softmax(-1) @ v
    return (out, v * 2) if keeps else out


def attention_inputs(rope_heads=1):
    return (
        randn(2, 4, 3, 24),
        randn(2, 4, 32),
        randn(2, rope_heads, 4, 8),
        randn(128, 32, scale=0.2),
    )


@pytest.mark.parametrize("swapped", [False, True])
def test_the_expansion_is_folded_into_the_queries_and_the_result(swapped):
    backend = check(lambda *xs: attention(*xs, swapped=swapped), *attention_inputs())
    assert backend.report.counts == {"mla": 1} and not backend.calls(torch.ops.aten.mm.default)


def test_an_expansion_that_is_needed_anyway_stays():
    backend = check(lambda *xs: attention(*xs, keeps=True), *attention_inputs())
    assert backend.report.counts == {"attention": 1}
    assert ["another use" in reason for _, reason in backend.reasons] == [True]


@pytest.mark.parametrize("fault", ["bias", "keys as heads", "a key for each head"])
def test_other_expansions_are_plain_attention(fault):
    options = {"bias": {"bias": randn(128)}, "keys as heads": {"order": (0, 1, 2, 3)}}.get(
        fault, {}
    )
    given = attention_inputs(4 if fault == "a key for each head" else 1)
    backend = check(
        lambda *xs: attention(
            *xs, **{k: v.to(xs[0]) if k == "bias" else v for k, v in options.items()}
        ),
        *given,
    )
    assert backend.report.counts == {"attention": 1}
    assert backend.reasons == (
        {("mla", "the latent's up-projection has a bias")} if fault == "bias" else set()
    )
