"""Where Inductor's own attention patterns match: SDPA for true attention, and nothing else."""

import copy
import math

import pytest
import torch
from torch._inductor import config

import fusion_passes
from fusion_passes.compile.dry_run import compile_afresh, passes_only
from fusion_passes.testing import RecordingBackend, assert_same_results
from fusion_patterns.graph.nodes import aten
from fusion_patterns.idioms.attention.sdpa import SDPA
from tests.harness import DEVICE, check, indices, randn


def swapped(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def heads_last(q, k, v, order=(0, 2, 1, 3), dim=-1):
    q, k, v = q.transpose(1, 2), k.permute(order), v.transpose(1, 2)
    return (q @ k.mT / 3.0).softmax(dim) @ v


def added(q, k, v, mask):
    return (q @ k.mT / 3.0 + mask).softmax(-1) @ v


def padded(q, k, v, mask, fill=-math.inf, hidden=0):
    q, k, v = swapped(q, k, v)
    scores = q @ k.mT / 3.0
    where = (mask == hidden).view(2, 1, 1, 8).expand_as(scores)
    return scores.masked_fill(where, scores.new_full((), fill)).softmax(-1) @ v


def chosen(q, k, v, seen, bias):
    scores = q @ k.permute(0, 1, 3, 2) / q.new_full((), 3.0)
    scores = torch.where(seen, scores, q.new_full((), torch.finfo(q.dtype).min))
    return (scores + bias).softmax(-1).to(v.dtype) @ v


def flat(q, k, v, order=(0, 2, 1)):
    return q.bmm(k.permute(order)).softmax(-1).bmm(v)


def qkv(*size, dtype=torch.bfloat16):
    """Every axis but the batch has one size, so that any mix-up still fits."""
    return [randn(*(size or (2, 8, 8, 8)), dtype=dtype) for _ in "qkv"]


def segments():
    return indices([[1, 1, 2, 2, 2, 0, 0, 0], [2, 1, 1, 1, 1, 1, 1, 0]])


def first_row_unseen():
    return (indices(range(8))[:, None] > indices(range(8)))[None, None]


TRUE = {
    "plain": lambda: (lambda q, k, v: (q @ k.mT * 0.3).softmax(-1) @ v, *qkv()),
    "heads last": lambda: (heads_last, *qkv()),
    "another permutation of k": lambda: (lambda *x: heads_last(*x, (0, 3, 1, 2)), *qkv()),
    "a scale of its own": lambda: (added, *qkv(), randn(2, 1, 8, 8)),
    "a mask of segments": lambda: (padded, *qkv(), segments()),
    "another segment hidden": lambda: (lambda *x: padded(*x, hidden=2), *qkv(), segments()),
    "a row of padding": lambda: (
        lambda *x: padded(*x, fill=-65504.0),
        *qkv(dtype=torch.float16),
        segments() * indices([[1], [0]]),
    ),
    "two masks": lambda: (chosen, *qkv(), first_row_unseen(), randn(2, 1, 8, 8).float()),
    "three axes": lambda: (flat, *qkv(8, 8, 8)),
}
FALSE = {
    "over queries": lambda: (lambda q, k, v: (q @ k.mT * 0.3).softmax(-2) @ v, *qkv()),
    "over heads": lambda: (lambda *x: heads_last(*x, dim=1), *qkv()),
    "a fill that hides nothing": lambda: (lambda *x: padded(*x, fill=0.5), *qkv(), segments()),
    "a multiple of the mask": lambda: (
        lambda q, k, v, mask: (q @ k.mT / 3.0).add(mask, alpha=3).softmax(-1) @ v,
        *qkv(),
        randn(2, 1, 8, 8),
    ),
}


def library_calls(backend):
    return sum(len(backend.calls(target)) for target in SDPA)


def inductor_alone_calls_sdpa(function, *inputs, dynamic=False):
    targets = set()

    def backend(module, examples):
        passes_only(
            copy.deepcopy(module), examples, {}, lambda g: targets.update(n.target for n in g.nodes)
        )
        return module.forward

    compile_afresh(function, backend, dynamic)(*inputs)
    return not targets.isdisjoint(SDPA)


def is_no_longer_inductors(*call, dynamic=False):
    """Up to torch 2.14 its patterns take every spelling here. Later ones are stricter."""
    return torch.__version__ >= "2.15" and not inductor_alone_calls_sdpa(*call, dynamic=dynamic)


def test_inductor_alone_takes_plain_attention_and_no_other_product():
    assert inductor_alone_calls_sdpa(*TRUE["plain"]())
    assert not inductor_alone_calls_sdpa(torch.matmul, *qkv()[:2])


@pytest.mark.parametrize("name", TRUE)
def test_true_attention_reaches_sdpa_without_our_pass(name):
    if name == "two masks" and DEVICE == "cuda":
        pytest.skip("on a GPU, SDPA would need its float32 mask rounded")
    backend = check(*TRUE[name](), passes=["add_rms_norm"])
    is_handed_over = library_calls(backend) == 1 and not backend.calls(aten.bmm.default)
    assert is_handed_over or is_no_longer_inductors(*TRUE[name]())


@pytest.mark.parametrize("name", FALSE)
def test_look_alikes_stay(name):
    backend = check(*FALSE[name]())
    assert not library_calls(backend) and "attention" not in backend.report.counts
    assert not any("keepdim" in node.kwargs for node in backend.calls(aten.sum.dim_IntList))


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_our_kernel_declines_reaches_sdpa(dynamic):
    backend, call = RecordingBackend(force=False), (heads_last, *qkv(3, 5, 2, 24))
    check(*call, backend=backend, dynamic=dynamic)
    assert library_calls(backend) == 1 or is_no_longer_inductors(*call, dynamic=dynamic)
    assert {name for name, _ in backend.reasons} == {"attention"}


def test_explain_takes_no_look_alike():
    function, *_ = FALSE["over queries"]()
    report = fusion_passes.explain(function, *qkv(1, 2, 64, 64))
    assert not report.counts and not report.skipped


@pytest.mark.slow
def test_through_inductor_and_beside_passes_of_the_user():
    def function(q, k, v):
        return (q @ k.mT * 0.3).softmax(-2) @ v, heads_last(q, k, v, (0, 3, 1, 2)).flatten(1)

    seen, hooks = [], ("joint_custom_pre_pass", "joint_custom_post_pass")
    with config.patch({hook: lambda graph, hook=hook: seen.append(hook) for hook in hooks}):
        assert_same_results(function, *qkv(), backend=fusion_passes.backend())
    assert tuple(seen) == hooks and not any(getattr(config, hook) for hook in hooks)


def as_on_a_gpu(a, b):
    """What Inductor makes of a `bmm` of one pair there."""
    return torch.mm(*(x.flatten(0, 1).squeeze(0) for x in (a, b))).unsqueeze(0).unflatten(0, (1, 1))


@pytest.mark.parametrize("product", [torch.matmul, as_on_a_gpu])
@pytest.mark.parametrize("queries", [1, 3])
def test_one_head_at_batch_one(product, queries):
    def function(q, k, v, mask):
        return product((product(q, k.mT) * 0.25 + mask).softmax(-1), v)

    inputs = randn(1, 1, queries, 16), *qkv(1, 1, 9, 16)[1:], randn(1, 1, queries, 9)
    assert check(function, *inputs, passes=["all"]).report.counts == {"attention": 1}


@pytest.mark.parametrize("dynamic", [False, True])
def test_neither_a_batch_nor_heads(dynamic):
    inputs = randn(3, 16), *qkv(9, 16)[1:], randn(3, 9)
    backend = check(added, *inputs, passes=["all"], dynamic=dynamic)
    assert backend.report.counts == {"attention": 1}


def test_a_float32_bias_is_not_rounded_for_sdpa():
    q, (k, v) = randn(2, 2, 4, 16), (randn(2, 2, 512, 16) for _ in "kv")
    alibi = 0.7 * indices(range(512)).float().view(1, 1, 1, 512)
    seen = indices([[[[1] * 512] * 4]], torch.bool)
    assert_same_results(chosen, q, k, v, seen, alibi, backend=RecordingBackend(force=False))


def test_one_head_whose_products_inductor_has_padded():
    def product(a, b):
        return torch.mm(torch.nn.functional.pad(a, (0, 0, 0, 5)), b)[:-5]

    def function(q, k, v):
        return product((product(q, k.T) / 4).softmax(-1), v)

    inputs = (randn(tokens, 16) for tokens in (3, 9, 9))
    assert check(function, *inputs, passes=["all"]).report.counts == {"attention": 1}
