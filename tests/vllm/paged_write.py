"""`python -m tests.vllm.paged_write`: our paged cache op and its rule, on stand-in layers."""

from types import SimpleNamespace

import torch
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config.utils import Range
from vllm.model_executor.layers.attention import attention  # noqa: F401  (Defines the write.)
from vllm.utils.torch_utils import LayerName
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from fusion_passes.testing import RecordingBackend
from fusion_passes.vllm import VllmPass, layer_ops
from tests.harness import indices, randn
from tests.patterns.spellings import rope


class OtherBackend:
    def do_kv_cache_update(self, layer, k, v, cache, slots):
        self.written = k, v, slots


def run(impl, slots):
    """The rotated k, v, and the cache after the op has had 8 tokens."""
    q, k, v = randn(8, 4, 16), *randn(2, 8, 2, 16)
    angles, cache = randn(2, 8, 8), torch.zeros_like(randn(3, 4, 2, 32)).transpose(1, 2)
    layer = SimpleNamespace(impl=impl, kv_cache_dtype="auto", attn_type="decoder")
    layer_ops._attention_context = lambda: lambda name: (None, layer, cache, slots)
    *rotated, _ = torch.ops.fusion_vllm.rope_kv_cache(q, k, v, LayerName("layer"), *angles)
    torch.testing.assert_close(rotated, list(torch.ops.fusion.qk_norm_rope(q, k, *angles)))
    return rotated[1], v, cache.transpose(1, 2).flatten(0, 1)


def slot_mappings():
    known = object.__new__(TritonAttentionImpl)
    assert not run(known, None)[2].any()
    k, v, cache = run(known, indices([9, -1, 0, -1, -1]))
    assert torch.equal(cache[[9, 0]], torch.cat((k, v), -1)[[0, 2]])
    assert not cache[1:9].any() and not cache[10:].any()


def a_backend_that_we_do_not_know_writes_for_itself():
    impl, slots = OtherBackend(), indices(range(8))
    k, v, cache = run(impl, slots)
    torch.testing.assert_close(impl.written, (k, v, slots), rtol=0, atol=0)
    assert not cache.any()


def a_layer_that_shares_a_cache_keeps_only_its_rotation():
    def layer(q, k, cos, sin):
        return rope(q, cos, sin), rope(k, cos, sin)

    backend = RecordingBackend()
    backend.pipeline = VllmPass(force=True)
    with pass_context(Range(1, 64)):
        torch.compile(layer, backend=backend)(randn(3, 4, 8), randn(3, 2, 8), *randn(2, 3, 1, 8))
    assert backend.report.counts == {"qk_norm_rope": 1}
    assert "keeps no k and v of its own" in backend.report.skipped[0].reason


if __name__ == "__main__":
    with torch.no_grad():
        slot_mappings()
        a_backend_that_we_do_not_know_writes_for_itself()
        a_layer_that_shares_a_cache_keeps_only_its_rotation()
    print("all agree")
