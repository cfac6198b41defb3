"""`python -m tests.vllm.attention`: our backend and our takeover against vLLM's Triton backend."""

import dataclasses
import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from fusion_kernels.cards.card import HOPPER, Card
from fusion_kernels.runtime.op import FP8
from fusion_passes.vllm import paged_attention
from fusion_passes.vllm.backends.dense import FusionAttentionBackend, FusionAttentionImpl
from fusion_passes.vllm.table import PASSES
from fusion_passes.vllm.takeovers import decodes
from fusion_passes.vllm.takeovers.takeover import Installation, Place, Stage
from tests.harness import DEVICE, indices, randn
from tests.kernels.attention_cases import starts
from tests.kernels.quant_cases import assert_same_steps

HALF = torch.float16  # The interpreter cannot run vLLM's kernel in bfloat16.


def layer_of(kind, cache_dtype="auto", slopes=None, window=None, **options):
    impl = kind(4, 64, 0.2, 2, slopes, window, cache_dtype, **options)
    scales = {f"_{x}_scale": torch.tensor(0.5 + i, device=DEVICE) for i, x in enumerate("qkv")}
    sizes = {"head_size": 64, "head_size_v": 64, "dtype": HALF}
    return SimpleNamespace(impl=impl, kv_cache_dtype=cache_dtype, **sizes, **scales)


def step(layer, queries=(1, 5), scale=None, **changes):
    """Write new keys after 20 old ones in each request, then attend."""
    torch.manual_seed(0)
    tokens, table = sum(queries), indices([[3, 0], [1, 2]], torch.int32)
    q, (k, v) = randn(tokens, 4, 64, dtype=HALF), randn(2, tokens, 2, 64, dtype=HALF)
    cache = randn(4, 16, 2, 128, dtype=HALF).transpose(1, 2)
    if layer.kv_cache_dtype == "fp8":
        cache = cache.to(FP8).view(torch.uint8)
    slots = indices(
        [16 * b + 4 + i for b, n in zip((0, 2), queries, strict=True) for i in range(n)]
    )
    fields = "seq_threshold_3D num_par_softmax_segments softmax_segm_output softmax_segm_max"
    fields += " softmax_segm_expsum mm_prefix_range_tensor rswa_prefix_lens rswa_window"
    metadata = SimpleNamespace(
        **dict.fromkeys(fields.split()), num_actual_tokens=tokens, max_query_len=max(queries),
        query_start_loc=starts(queries), seq_lens=indices(queries, torch.int32) + 20,
        max_seq_len=32, block_table=table, causal=True, use_cascade=False,
    )  # fmt: skip
    vars(metadata).update(changes)
    layer.impl.do_kv_cache_update(layer, k, v, cache, slots)
    out = torch.empty_like(q, dtype=HALF if scale is None else FP8)
    return layer.impl.forward(layer, q, k, v, cache, metadata, output=out, output_scale=scale)


def route(layer, force=False, mode=CUDAGraphMode.FULL_AND_PIECEWISE, drafts=0):
    layers = {"attention": layer, "experts": SimpleNamespace()}
    compilation = SimpleNamespace(static_forward_context=layers, cudagraph_mode=mode)
    config = SimpleNamespace(compilation_config=compilation, num_speculative_tokens=drafts)
    installation = Installation("attention", PASSES["attention"].takeovers)
    installation.advance(Stage.READY, Place(torch.device(DEVICE), force, config))
    return installation.report


def both_agree_with_vllm():
    slopes, sinks = [0.5, 0.25, 0.1, 0.01], randn(4, dtype=torch.float32) + 2
    for options in ({"window": 7, "logits_soft_cap": 3.0, "sinks": sinks}, {"slopes": slopes}):
        theirs, routed = (layer_of(TritonAttentionImpl, **options) for _ in range(2))
        if "slopes" in options:
            theirs.impl.alibi_slopes = theirs.impl.alibi_slopes.to(DEVICE)
        assert route(routed, force=True).counts == {"attention": 1}
        for ours in (routed, layer_of(FusionAttentionImpl, **options)):
            torch.testing.assert_close(step(ours), step(theirs), atol=2e-3, rtol=2e-3)
            scale = torch.tensor([0.01], device=DEVICE)  # What vLLM's `fuse_attn_quant` passes.
            assert_same_steps(step(ours, scale=scale), (step(ours).float() / scale).to(FP8))
    encoders = (
        layer_of(kind, window=3, attn_type="encoder_only")
        for kind in (FusionAttentionImpl, TritonAttentionImpl)
    )
    outputs = (step(layer, seq_lens=indices([1, 5], torch.int32)) for layer in encoders)
    torch.testing.assert_close(*outputs, atol=2e-3, rtol=2e-3)
    if DEVICE == "cuda":  # The interpreter misrounds vLLM's casts to FP8.
        outputs = (step(layer_of(k, "fp8")) for k in (FusionAttentionImpl, TritonAttentionImpl))
        torch.testing.assert_close(*outputs, atol=0.02, rtol=0.02)


def only_plain_decodes_are_routed():
    def is_ours(queries, routing=(), **changes):
        layer = layer_of(TritonAttentionImpl)
        assert route(layer, **dict(routing)).counts == route(layer).counts == {"attention": 1}
        layer.impl.forward.theirs = lambda *args, **kwargs: None
        return step(layer, queries, **changes) is not None

    decodes.card_of = lambda device: HOPPER
    assert is_ours((1, 1)) and not is_ours((1, 2))
    assert is_ours((4, 4), {"drafts": 3}) and not is_ours((4, 5), {"drafts": 3})
    assert not is_ours((1, 1), use_cascade=True) and not is_ours((1, 1), causal=False)
    assert not is_ours((1, 1), mm_prefix_range_tensor=indices([0]))
    assert is_ours((1, 1), added_later=None) and not is_ours((1, 1), added_later=0.5)
    assert not is_ours((1, 1), {"mode": CUDAGraphMode.FULL}, num_actual_tokens=64)


def layers_that_stay_say_why():
    class Other(TritonAttentionImpl):
        def forward(self):
            pass

    parallel = layer_of(TritonAttentionImpl)
    parallel.impl.total_cp_world_size = 2
    for layer, reason in (
        (layer_of(Other), "not for Other"),
        (parallel, "no context parallelism"),
        (layer_of(TritonAttentionImpl, "fp8"), "faster on an FP8 cache"),
        (layer_of(TritonAttentionImpl, "fp8_e5m2"), "cannot read"),
        (layer_of(TritonAttentionImpl, attn_type="encoder_only"), "an encoder_only layer"),
        (layer_of(TritonAttentionImpl, use_alibi_sqrt=True), "square-root ALiBi"),
    ):
        report = route(layer)
        assert not report.counts and reason in report.skipped[0].reason
        assert "forward" not in vars(layer.impl)


def a_changed_release_is_left():
    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, temperature):
        pass

    forward.__module__, forward.__qualname__ = "vllm.later", "TritonAttentionImpl.forward"
    later = dataclasses.make_dataclass(
        "Later", ["temperature"], bases=(triton_attn.TritonAttentionMetadata,), kw_only=True
    )
    for change, reason in (
        ((TritonAttentionImpl, "forward", forward), "TritonAttentionImpl.forward takes (self, "),
        ((triton_attn, "TritonAttentionMetadata", later), "it does not know temperature in Later"),
        ((triton_attn, "TritonAttentionMetadata", None), "looking at vLLM's code raised"),
    ):
        layer = layer_of(TritonAttentionImpl)
        with mock.patch.object(*change):
            report = route(layer, force=True)
        assert not report.counts and report.skipped[0].reason.startswith(reason), report
        assert "forward" not in vars(layer.impl)


def a_forward_on_the_instance_is_not_bypassed():
    """Gemma 4 has one layer attend with another's cache and metadata."""
    producer, reader = (layer_of(TritonAttentionImpl) for _ in range(2))
    own = producer.impl.forward = functools.partial(reader.impl.forward)
    report = route(producer, force=True)
    assert not report.counts and "has a forward of its own" in report.skipped[0].reason
    assert producer.impl.forward is own
    reader.impl.forward = reader.impl.forward  # As vLLM's offloading leaves it.
    assert route(reader, force=True).counts == {"attention": 1}


def an_fp8_cache_needs_sm_89():
    layers = [layer_of(TritonAttentionImpl, "fp8") for _ in range(2)]
    with mock.patch.object(paged_attention, "card_of", lambda device: Card("sm_86")):
        assert route(layers[0], force=True).skipped[0].reason == "our kernels have no FP8 on sm_86"
        with pytest.raises(ValueError, match="does not support an FP8 cache below sm_89"):
            layer_of(FusionAttentionImpl, "fp8")
        layer_of(FusionAttentionImpl)
    with mock.patch.object(paged_attention, "card_of", lambda device: Card("sm_89")):
        assert route(layers[1], force=True).counts == {"attention": 1}


def the_backend_refuses_what_it_lacks():
    assert AttentionBackendEnum.CUSTOM.get_class() is FusionAttentionBackend
    assert not FusionAttentionBackend.supports_kv_cache_dtype("fp8_e5m2")
    assert not FusionAttentionBackend.supports_mm_prefix()
    with pytest.raises(ValueError, match="does not support chunk_lookback"):
        layer_of(FusionAttentionImpl, chunk_lookback=0)
    impl = FusionAttentionImpl.__new__(FusionAttentionImpl)
    impl.total_cp_world_size = 2
    with pytest.raises(ValueError, match="does not support context parallelism"):
        impl.__init__(4, 64, 0.2, 2)


if __name__ == "__main__":
    if DEVICE == "cpu":  # vLLM's cache write asks.
        torch.cuda.get_device_capability = lambda *args: (9, 0)
    with torch.no_grad():
        both_agree_with_vllm()
        only_plain_decodes_are_routed()
        layers_that_stay_say_why()
        a_changed_release_is_left()
        a_forward_on_the_instance_is_not_bypassed()
        an_fp8_cache_needs_sm_89()
        the_backend_refuses_what_it_lacks()
    print("all agree")
