"""`python -m tests.vllm.paged_write`: our paged cache op and its rule, on stand-in layers."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config.utils import Range
from vllm.model_executor.layers.attention import attention, mla_attention  # noqa: F401  (vLLM ops.)
from vllm.utils.torch_utils import LayerName
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from fusion_kernels.cards.card import Card
from fusion_passes.testing import RecordingBackend
from fusion_passes.vllm import VllmPass, paged_attention
from fusion_passes.vllm.rules import latent_cache, layer_ops, paged_cache
from fusion_patterns.engine.traced import trace
from tests.harness import indices, randn
from tests.patterns.spellings import rope


class OtherBackend:
    def do_kv_cache_update(self, layer, k, v, cache, slots):
        self.written = k, v, slots


def run(impl, slots, cache_dtype="auto"):
    """The rotated k, v, and the cache after the op has had 8 tokens."""
    q, k, v = randn(8, 4, 16), *randn(2, 8, 2, 16)
    angles, cache = randn(2, 8, 8), torch.zeros_like(randn(3, 4, 2, 32)).transpose(1, 2)
    layer = SimpleNamespace(impl=impl, kv_cache_dtype=cache_dtype, attn_type="decoder")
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


def a_write_on_the_instance_is_called():
    impl = object.__new__(TritonAttentionImpl)
    impl.do_kv_cache_update = mock.Mock()
    assert not run(impl, indices(range(8)))[2].any() and impl.do_kv_cache_update.called


def below_sm_89_vllm_writes_an_fp8_cache():
    def recorded(owner):
        write = owner.do_kv_cache_update
        own = {"__module__": write.__module__, "__qualname__": write.__qualname__}
        return type("Impl", (), {"do_kv_cache_update": mock.Mock(**own)})()

    slots, scale = indices(range(8)), torch.ones(())
    with (
        mock.patch.object(paged_attention, "card_of", lambda device: Card("sm_80")),
        mock.patch.object(paged_cache.logger, "warning") as warning,
        mock.patch.object(torch.ops.vllm, "unified_mla_kv_cache_update") as write_latents,
    ):
        impl = recorded(TritonAttentionImpl)
        assert run(impl, slots)[2].any() and not impl.do_kv_cache_update.called
        assert not run(impl, slots, "fp8")[2].any() and impl.do_kv_cache_update.called

        layer = SimpleNamespace(
            impl=recorded(MLAAttentionImpl), kv_cache_dtype="fp8", use_pcp=False, _k_scale=scale
        )
        cache = torch.zeros_like(randn(2, 4, 48), dtype=torch.uint8)
        layer_ops._attention_context = lambda: lambda name: (None, layer, cache, slots)
        rows = randn(8, 2, 32), randn(8, 32), randn(8, 16)
        latent_cache._mla_rope_cache(*rows, "layer", *randn(2, 8, 8))
        assert write_latents.called and not cache.any()
    said = [(call.args[1], call.args[3]) for call in warning.call_args_list]
    assert said == [(name, "our kernels have no FP8 on sm_80") for name in ("rope_kv_cache", "mla")]


def a_layer_that_shares_a_cache_keeps_only_its_rotation():
    def layer(q, k, cos, sin):
        return rope(q, cos, sin), rope(k, cos, sin)

    backend = RecordingBackend()
    backend.pipeline = VllmPass(force=True)
    with pass_context(Range(1, 64)):
        torch.compile(layer, backend=backend)(randn(3, 4, 8), randn(3, 2, 8), *randn(2, 3, 1, 8))
    assert backend.report.counts == {"qk_norm_rope": 1}
    assert "keeps no k and v of its own" in backend.report.skipped[0].reason


def the_rules_take_only_a_write_that_comes_straight_from_rope():
    def dense(change, q, k, v, cos, sin):
        q, k = rope(q, cos, sin), rope(k, cos, sin)
        return q, torch.ops.vllm.unified_kv_cache_update(change(k), v, LayerName("layer"))

    def latent(change, q, down, cos, sin):
        q, latent, k = torch.ops.fusion.mla_rope(q, *down.split((32, 8), -1), cos, sin)
        rest = LayerName("layer"), "auto", cos[0, 0]
        return q, torch.ops.vllm.unified_mla_kv_cache_update(latent, change(k[:, None]), *rest)

    dense_inputs = randn(3, 4, 8), *randn(2, 3, 2, 8), *randn(2, 3, 1, 8)
    latent_inputs = randn(3, 4, 24), randn(3, 40), *randn(2, 3, 8)
    for layer, inputs, name, change, reason in (
        (dense, dense_inputs, "rope_kv_cache", lambda k: k, None),
        (dense, dense_inputs, "rope_kv_cache", lambda k: k.flip(0), "does not go straight"),
        (dense, dense_inputs, "rope_kv_cache", lambda k: k.reshape(3, 4, 4), "other heads"),
        (latent, latent_inputs, "mla", lambda k: k, None),
        (latent, latent_inputs, "mla", lambda k: k.flip(0), "do not go straight"),
    ):
        with FakeTensorMode() as mode:
            graph = trace(partial(layer, change), [*map(mode.from_tensor, inputs)]).graph
        with pass_context(Range(1, 64)):
            report = VllmPass([name], force=True).rewrite(graph)
        assert report.counts[name] == (reason is None), str(report)
        assert [reason in skip.reason for skip in report.skipped] == [True] * bool(reason)


if __name__ == "__main__":
    with torch.no_grad():
        slot_mappings()
        a_backend_that_we_do_not_know_writes_for_itself()
        a_write_on_the_instance_is_called()
        below_sm_89_vllm_writes_an_fp8_cache()
        a_layer_that_shares_a_cache_keeps_only_its_rotation()
        the_rules_take_only_a_write_that_comes_straight_from_rope()
    print("all agree")
