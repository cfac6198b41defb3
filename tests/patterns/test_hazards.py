"""Valid programs in which a careless rewrite changes values, aliasing or guards."""

import pytest
import torch
import torch.nn.functional as F

import fusion_passes
from fusion_kernels.cards.card import HOPPER
from fusion_passes.testing import RecordingBackend
from fusion_patterns.engine import run
from tests.harness import DEVICE, check, indices, randn
from tests.patterns.spellings import norm, rope_by_pairs, unit, wide


def siblings(x, a, b):
    return F.linear(x, a), F.linear(x, b)


def two_sums(x, a, b):
    total = wide(a) + wide(b)
    return unit(total).to(a.dtype), total.to(a.dtype), total.to(a.dtype)


def slice_of_an_updated_copy(x, a, b):
    copy = a.clone()
    copy[:, :4] = b[:, :4]
    return copy[:, 4:], F.linear(x, b)


@pytest.mark.parametrize("function", [siblings, two_sums, slice_of_an_updated_copy])
def test_results_keep_their_strides_and_share_no_memory(function):
    inputs, backend = (randn(3, 8), randn(4, 8), randn(4, 8)), RecordingBackend()
    results = torch.compile(function, backend=backend)(*inputs)
    assert backend.report.counts
    assert [r.stride() for r in results] == [r.stride() for r in function(*inputs)]
    storages = [tensor.untyped_storage().data_ptr() for tensor in (*inputs, *results)]
    assert len(set(storages)) == len(storages)


def test_an_identity_permute_is_no_transpose():
    def function(x, weight):
        return x @ (same := weight.permute(0, 1)), same

    assert not check(function, randn(3, 8), randn(8, 8), passes=["all"]).report.counts


def test_cos_and_sin_may_vary_along_different_axes():
    def function(q, k, table, positions):
        cos, sin = table[positions].chunk(2, -1)
        return [rope_by_pairs(x, cos[:, None, None], sin[None, :, None]) for x in (q, k)]

    backend = check(function, randn(3, 3, 4, 8), randn(3, 3, 2, 8), randn(9, 8), indices([4, 0, 7]))
    assert not backend.report.counts and "but sin is [1, 3, 4]" in str(backend.report)


def test_a_constant_is_rounded_to_its_dtype():
    def function(gate, up):
        return F.silu(gate) * (up + torch.full((), 2.7, dtype=torch.int64, device=DEVICE))

    assert check(function, *randn(2, 3, 8)).report.counts == {"gated_activation": 1}


def test_a_layer_whose_residual_is_its_own_prologues_sum():
    def function(x, residual, gain, weight):
        total = x + residual
        return total + F.linear(norm(total, gain), weight)

    backend = check(function, *randn(2, 3, 8), randn(8), randn(8, 8), passes=["fused_linear"])
    assert backend.report.counts == {"fused_linear": 1}


@pytest.mark.parametrize(
    "function",
    [lambda x: x.pow(2).sum(-1), lambda x: torch.cat((x[:, 1:] - x[:, :-1], x[:, :1]), -1)],
)
def test_other_code_keeps_its_dynamic_sizes(function):
    backend = RecordingBackend()
    for size in (5, 9, 12):
        check(function, randn(3, size), backend=backend, dynamic=True)
    assert len(backend.after) == 1


def test_a_size_marked_dynamic_is_never_guarded():
    backend, weight = RecordingBackend(force=False, card=HOPPER), randn(1024, 2048, scale=0.02)
    compiled = torch.compile(lambda x, y: (F.linear(x, weight), unit(y + y)), backend=backend)
    for size in (3, 70):
        x, y = randn(size, 2048), randn(2, size + 1)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=100)
        torch._dynamo.mark_dynamic(y, 1)
        compiled(x, y)
    assert len(backend.after) == 1 and backend.report.counts == {"fused_linear": 1}
    assert backend.reasons == {("add_rms_norm", "the norm's width is symbolic")}


def test_explain_goes_on_past_the_branches_of_a_cond():
    def function(x, weight):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (F.linear(x, weight),))

    assert fusion_passes.explain(function, randn(1, 64), randn(64, 64)).counts == {
        "fused_linear": 1
    }


def test_a_stage_that_raises_leaves_the_graph_unchanged(monkeypatch):
    monkeypatch.setattr(run.Rewriter, "lower", lambda self: 1 / 0)
    backend = RecordingBackend(strict=False)
    check(lambda x, weight: norm(x + x, weight), randn(3, 8), randn(8), backend=backend)
    assert backend.after[0].code == backend.before[0].code
    assert not backend.report.counts and "raised ZeroDivisionError" in str(backend.report)


@pytest.mark.parametrize("copied", [False, True])
def test_a_slice_of_a_fused_result_is_read_as_complex_only_through_a_copy(copied):
    def function(x, a, b):
        first, second = F.linear(x, a), F.linear(x, b).view(3, 2, 2)
        return first + 1, torch.view_as_complex(second.tanh() if copied else second).abs()

    inputs = (randn(n, 8, dtype=torch.float32) for n in (3, 5, 4))
    backend = check(function, *inputs, passes=["fused_linear"])
    assert any("depends on strides" in reason for _, reason in backend.reasons) != copied
