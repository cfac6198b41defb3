import pytest
import torch
from torch._inductor.utils import run_and_get_code

import fusion_passes
from fusion_passes import QKNormRopeFusionPattern
from fusion_passes.testing import RecordingBackend
from fusion_patterns.rules.rope_kv_cache import RopeKVCacheFusionPattern
from fusion_patterns.terms import sized
from tests.harness import check, indices, randn
from tests.patterns.spellings import norm, rope


def inputs(q_heads=4):
    caches = randn(2, 2, 37, 16), randn(2, 2, 37, 16)
    heads = [randn(2, 3, count, 16) for count in (q_heads, 2, 2)]
    return *caches, indices([5, -1, 2]), *heads, *randn(2, 16), *randn(2, 3, 16)


def layer(write, k_first=False):
    def function(k_cache, v_cache, slots, q, k, v, q_weight, k_weight, cos, sin):
        pairs = [(q, q_weight), (k, k_weight)][:: -1 if k_first else 1]
        q, k = [rope(norm(x, w).transpose(1, 2), cos, sin) for x, w in pairs][
            :: -1 if k_first else 1
        ]
        extra = write(k_cache, v_cache, slots, k, v.transpose(1, 2))
        return (extra, q) if k_first else (q, extra)

    return function


def store(k_cache, v_cache, slots, k, v):
    k_cache[:, :, slots], v_cache[:, :, slots] = k, v
    return k


@pytest.mark.parametrize("k_first", [False, True])
def test_k_is_told_from_q_by_the_write(k_first):
    backend = check(layer(store, k_first), *inputs(q_heads=2))
    assert backend.report.counts == {"qk_norm_rope": 1, "rope_kv_cache": 1}


def test_it_can_be_selected_alone():
    assert check(layer(store), *inputs(), passes=["rope_kv_cache"]).report.counts == {
        "rope_kv_cache": 1
    }


@pytest.mark.parametrize("heads", [2, 4])
def test_the_pattern_is_what_matches(heads):
    class Narrower(RopeKVCacheFusionPattern):
        def pattern(self, q, k, v, cos, sin, k_cache, v_cache, slots, k_index):
            v = sized(v, f"batch {heads} tokens dim")
            return super().pattern(q, k, v, cos, sin, k_cache, v_cache, slots, k_index)

    backend = RecordingBackend()
    backend.pipeline.rules = lambda: [QKNormRopeFusionPattern(), Narrower()]
    check(layer(store), *inputs(), backend=backend)
    assert backend.report.counts["rope_kv_cache"] == (heads == 2)


@pytest.mark.slow
def test_inductor_makes_no_copy_of_the_cache():
    def function(k_cache, v_cache, slots, q, k, v, q_weight, k_weight, cos, sin):
        q, k = (rope(x.transpose(1, 2), cos, sin) for x in (q, k))
        store(k_cache, v_cache, slots, k, v.transpose(1, 2))
        return q

    _, (code,) = run_and_get_code(
        check, function, *inputs(), backend=fusion_passes.backend(force=True)
    )
    calls = code[
        code.index("def call(") : code.index(
            "def get_args(" if "def get_args(" in code else "def benchmark_"
        )
    ]
    assert "torch.ops.fusion.rope_kv_cache.default.at_site(" in calls
    assert "empty_strided" not in calls and "clone" not in calls and "copy_" not in calls


def reads_the_old_cache(k_cache, *rest):
    before = k_cache * 2
    store(k_cache, *rest)
    return before


def accumulates(k_cache, v_cache, slots, k, v):
    torch.ops.aten.index_put_(k_cache, [None, None, slots], k, True)
    return v


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (reads_the_old_cache, "aten.mul reads the k cache as it was before the write"),
        (accumulates, "k is added to the cache, not stored"),
        (
            lambda kc, vc, s, k, v: store(kc, vc, s, k, v * k),
            "one of its inputs is computed from one of its results",
        ),
        (
            lambda kc, vc, s, k, v: kc.index_copy_(2, s.abs(), k) + 0,
            "no v is written to the same slots as k",
        ),
        (
            lambda kc, vc, s, k, v: store(kc, vc, s, k.transpose(0, 1), v),
            "k is rearranged or converted between RoPE and the cache",
        ),
        (
            lambda kc, vc, s, k, v: kc.index_copy(2, s.abs(), k),
            "the k cache is not a graph input that this write alone updates",
        ),
        (
            lambda kc, vc, s, k, v: store(kc, vc, s, (k / 2).clamp(-9, 9), v),
            "k is scaled or otherwise changed between RoPE and the cache",
        ),
        (
            lambda kc, vc, s, k, v: torch.cat((kc, k), 2),
            "the cache grows by concatenation; a StaticCache is written in place",
        ),
    ],
)
def test_near_misses(write, reason):
    backend = check(layer(write), *inputs())
    assert backend.report.counts == {"qk_norm_rope": 1}
    assert backend.reasons == {("rope_kv_cache", reason)}
