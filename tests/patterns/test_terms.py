"""Rules of one's own that are written with terms. They import nothing private."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import fusion_passes
from fusion_kernels.cards.card import HOPPER
from fusion_passes import QKNormRopeFusionPattern, Refusal, Rule
from fusion_passes.testing import RecordingBackend, assert_counts
from fusion_patterns import terms
from tests.harness import check, randn
from tests.patterns.random_blocks import NORMS, NOT_NORMS
from tests.patterns.spellings import norm, rope, rope_interleaved


@torch.library.custom_op("fusion_tests::norm_tanh", mutates_args=())
def norm_tanh(
    x: torch.Tensor, weight: torch.Tensor | None, eps: float, offset: float
) -> torch.Tensor:
    gain = None if weight is None else weight.float() + offset
    return F.rms_norm(x.float(), x.shape[-1:], gain, eps).tanh().to(x.dtype)


norm_tanh.register_fake(lambda x, *others: x.new_empty(x.shape))


class NormTanh(Rule):
    name = "norm_tanh"

    def pattern(self, x, weight, eps, offset):
        return terms.private(terms.rms_norm(x, weight, eps, offset), "the norm").tanh()

    def rewrite(self, match):
        return match.call(norm_tanh, match.x, match.weight, match.eps, match.offset)


@pytest.mark.parametrize("spelling", range(len(NORMS)))
def test_every_spelling_is_found_beside_all_passes(spelling):
    def function(x, y, weight):
        return NORMS[spelling](x + y, weight).tanh()

    backend = check(function, *randn(2, 3, 8), randn(8), passes=["all", NormTanh])
    assert_counts(backend, norm_tanh=1)
    assert len(backend.calls(torch.ops.fusion_tests.norm_tanh.default)) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_through_inductor_and_as_its_own_example(dynamic):
    rule, backend = NormTanh(), fusion_passes.backend([NormTanh], force=True, strict=True)
    inputs = randn(3, 8), randn(8)
    check(lambda x, w: rule.pattern(x, w, 1e-5, 0.0), *inputs, backend=backend, dynamic=dynamic)
    assert_counts(backend, norm_tanh=1)
    assert pickle.dumps(backend.pipeline)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: NOT_NORMS[2](x, w).tanh(), None),
        (lambda x, w: norm(x, w).sin(), None),
        (lambda x, w: (norm(x, w) + w).tanh(), "the pattern leaves out rms_norm's bias"),
        (lambda x, w: (y := norm(x, w)).tanh() * y, "the norm has a second consumer, aten.mul"),
    ],
)
def test_what_is_left(function, reason):
    backend = check(function, randn(3, 8), randn(8), passes=[NormTanh])
    assert not backend.report.counts
    assert backend.reasons == ({("norm_tanh", reason)} if reason else set())


def test_a_rule_refuses_and_says_where_it_pays():
    class Choosy(NormTanh):
        def check(self, match):
            if match.tensor(match.x).shape[-1] % 8:
                raise Refusal("the width is no multiple of 8")

        def unprofitable(self, op, target):
            return None if target.card.arch == "sm_80" else "only timed on an A100"

    def function(x, y):
        return [F.rms_norm(each, each.shape[-1:], eps=1e-6).tanh() for each in (x, y)]

    backend = RecordingBackend([Choosy], force=False, card=HOPPER)
    check(function, randn(3, 8), randn(3, 6), backend=backend)
    assert {reason for _, reason in backend.reasons} == {
        "the width is no multiple of 8",
        "only timed on an A100",
    }
    assert backend.after[0].code == backend.before[0].code


class TwoWaves(Rule):
    """Operators commute, PyTorch's functions are decomposed, and results may lie apart."""

    def pattern(self, x, y):
        return terms.siblings(F.softplus(terms.sized(x, "rows 8")) + 2 * y, x.square().cos())

    def rewrite(self, match):
        assert match.rows == 3
        return match.call(lambda x, y: (F.softplus(x) + y + y, (x * x).cos()), match.x, match.y)


@pytest.mark.parametrize(("factor", "width", "count"), [(2, 8, 1), (3, 8, 0), (2, 4, 0)])
def test_operators_constants_sizes_and_siblings(factor, width, count):
    def function(x, y):
        return y.square().cos(), x.square().cos(), y * factor + F.softplus(x)

    assert_counts(check(function, *randn(2, 3, width), passes=[TwoWaves]), TwoWaves=count)


def test_the_pattern_of_a_built_in_rule_is_what_matches():
    class Interleaved(QKNormRopeFusionPattern):
        def pattern(self, q, k, cos, sin):
            return [terms.rope(x, cos, sin, interleaved=True) for x in (q, k)]

        def check(self, match):
            match.q_norm = match.k_norm = None
            super().check(match)

    inputs = randn(3, 4, 8), randn(3, 2, 8), *randn(2, 3, 1, 8)
    for turn, count in ((rope, 0), (rope_interleaved, 1)):
        function = lambda q, k, *angles, turn=turn: (turn(q, *angles), turn(k, *angles))  # noqa: E731
        assert_counts(check(function, *inputs, passes=[Interleaved]), qk_norm_rope=count)


def test_a_pattern_that_terms_cannot_hold_is_refused_by_name():
    class Sums(NormTanh):
        def pattern(self, x):
            return x.cumsum(0)

    with pytest.raises(TypeError, match="the pattern of Sums: cumsum is not elementwise"):
        fusion_passes.backend([Sums])


def rule_of(pattern):
    """It puts the pattern in its own place, so a match that is too wide shows in the values."""

    class Same(Rule):
        def pattern(self, x, y):
            return pattern(x, y)

        def rewrite(self, match):
            return match.call(pattern, match.x, match.y)

    return Same()


@pytest.mark.parametrize(
    ("pattern", "look_alike"),
    [
        (lambda x, y: torch.add(x, y, alpha=2).tanh(), lambda x, y: (x + y).tanh()),
        (lambda x, y: x * y, lambda x, y: x.float() * y.float()),
        (lambda x, y: x * y - 1, lambda x, y: (x.float() * y.float()).bfloat16() - 1),
    ],
)
def test_a_factor_a_widening_or_a_rounding_is_not_lost(pattern, look_alike):
    inputs = randn(2, 3, 8, dtype=torch.float16)
    assert_counts(check(pattern, *inputs, passes=[rule_of(pattern)]), Same=1)
    assert_counts(check(look_alike, *inputs, passes=[rule_of(pattern)]))


def test_an_optional_function_that_is_decomposed_is_left_out_whole():
    class Halved(Rule):
        def pattern(self, x):
            return terms.optional(terms.named(F.gelu(x), "act")).tanh()

        def rewrite(self, match):
            return match.call(lambda x: (F.gelu(x) if match.act else x).tanh(), match.x)

    backend = check(lambda x: [(x * 0.5).tanh(), F.gelu(x).tanh()], randn(3, 8), passes=[Halved])
    assert_counts(backend, Halved=2)


def test_a_pattern_cannot_round():
    with pytest.raises(TypeError, match=r"cannot round to torch\.bfloat16"):
        fusion_passes.backend([rule_of(lambda x, y: x.bfloat16() + y)])
