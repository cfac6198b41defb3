"""`python -m tests.vllm.contracts`: what the takeovers know, against the installed vLLM's classes.

Most of those backends need a GPU to run. A list that is out of date would lose their takeover.
"""

import dataclasses
import pkgutil
from types import SimpleNamespace as Has
from unittest import mock

import torch
from vllm import _custom_ops
from vllm.compilation import caching
from vllm.compilation.counter import compilation_counter
from vllm.config import CompilationConfig, CUDAGraphMode
from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS
from vllm.forward_context import override_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.fused_moe.router import (
    fused_topk_bias_router,
    fused_topk_router,
    grouped_topk_router,
)
from vllm.model_executor.layers.mamba.linear.bailing_linear_attn import BailingMoELinearAttention
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.backends.mla.triton_mla import TritonMLAImpl

from fusion_kernels.cards.card import HOPPER
from fusion_passes.cli.models import _NEVER_HALF
from fusion_passes.vllm import releases
from fusion_passes.vllm.hooks import start_up, summary
from fusion_passes.vllm.known import unknown_signature
from fusion_passes.vllm.table import PASSES
from fusion_passes.vllm.takeovers import decodes, latent_decodes, lightning, routers, sparse
from fusion_passes.vllm.takeovers.takeover import Installation, Place, Stage
from tests.harness import DEVICE, randn
from tests.vllm import mixers

# A batch that sets one of these is vLLM's. Any other field must be known.
LEFT = {
    *("mm_prefix_range_tensor", "mm_prefix_query_range_tensor"),
    *("rswa_prefix_lens", "rswa_window", "rswa_window_tensor"),
    *("shardq", "num_accepted_tokens", "query_start_loc_d", "checkpoint"),
}
HAS_SPARSE = releases.installed().startswith("0.26")


def filled(path, **values):
    """The real dataclass, with every field set but those in `LEFT`."""
    kind = pkgutil.resolve_name(path)
    names = {field.name for field in dataclasses.fields(kind)} - LEFT
    return kind(**dict.fromkeys(names, 576) | values)


def impl_class(name, metadata):
    return pkgutil.resolve_name(f"{metadata.partition(':')[0]}:{name.partition('.')[0]}")


def each_field_is_known_or_left():
    cases = [(decodes._FIELDS, path) for path in decodes._METADATA.values()]
    for path in latent_decodes._METADATA.values():
        cases += [(latent_decodes._FIELDS, f"{path}Metadata")]
        cases += [(latent_decodes._DECODE_FIELDS, f"{path}DecodeMetadata")]
    cases += [(lightning._FIELDS, lightning._METADATA)]
    cases += [(sparse._FIELDS, path) for path in sparse._METADATA.values() if HAS_SPARSE]
    for fields, path in cases:
        assert fields.unsupported(path) is None, fields.unsupported(path)
        batch = filled(path)
        assert fields.cover(batch), (path, vars(batch).keys() - fields.known)
        for name in [*LEFT & vars(batch).keys(), "added_later"]:
            with mock.patch.object(batch, name, torch.zeros(1), create=True):
                assert not fields.cover(batch), (path, name)


def each_dense_signature_is_known():
    for name, path in decodes._METADATA.items():
        assert unknown_signature(impl_class(name, path).forward, decodes._PARAMETERS) is None


def installed(kind, force=True, graphs=CUDAGraphMode.NONE, **settings):
    """A layer of latent attention that has its class's methods and no weights."""
    layer = object.__new__(MLAAttention)
    vars(layer).update(
        impl=object.__new__(kind), kv_cache_dtype="auto", W_UV=randn(1), kv_b_proj=None,
        use_pcp=False, qk_nope_head_dim=128, kv_lora_rank=512, qk_rope_head_dim=64, num_heads=16,
    )  # fmt: skip
    vars(layer.impl).update(settings)
    config = Has(
        compilation_config=Has(static_forward_context={"latent": layer}, cudagraph_mode=graphs),
        parallel_config=Has(decode_context_parallel_size=1),
        num_speculative_tokens=0,
    )
    installation = Installation("mla", PASSES["mla"].takeovers)
    installation.advance(Stage.READY, Place(torch.device(DEVICE), force, config))
    assert str(installation.report) == "fused: mla x1", (kind, installation.report)
    return layer, installation


def each_latent_backend_is_taken():
    kinds = {impl_class(*each): each[1] for each in latent_decodes._VENDORS.items()}
    for kind, path in (kinds | {TritonMLAImpl: latent_decodes._COMMON}).items():
        ours, options = installed(kind)[0].forward_impl, {"output": 1, "output_scale": None}
        decode = filled(f"{path}DecodeMetadata", seq_lens=torch.zeros(1))
        batch = filled(f"{path}Metadata", num_prefills=0, decode=decode)
        assert ours._takes(batch, options)
        batch.decode.added_later = 1
        assert not ours._takes(batch, options)


@mock.patch.object(latent_decodes, "card_of", lambda device: HOPPER)
def cuda_graphs_lower_the_limit_on_latent_decodes():
    for name, path in latent_decodes._VENDORS.items():
        for graphs, most in ((CUDAGraphMode.NONE, 48), (CUDAGraphMode.FULL_AND_PIECEWISE, 2)):
            ours = installed(impl_class(name, path), False, graphs)[0].forward_impl
            for requests in (most, most + 1):
                decode = filled(f"{path}DecodeMetadata", seq_lens=torch.zeros(requests))
                batch = filled(f"{path}Metadata", num_prefills=0, max_query_len=1, decode=decode)
                assert ours._takes(batch, {"output": 1}) == (requests == most)


def the_indexer_gets_its_top_k_back():
    theirs = _custom_ops.top_k_per_row_decode
    for each in sparse._METADATA.items() if HAS_SPARSE else ():
        (layer, first), (_, second) = installed(impl_class(*each)), installed(impl_class(*each))
        assert _custom_ops.top_k_per_row_decode is sparse.top_k_of_decodes
        layer.impl.forward_mqa.theirs = lambda *args: "theirs"
        assert layer.impl.forward_mqa(None, None, Has(added_later=1), layer) == "theirs"
        first.undo(), second.undo()
        assert _custom_ops.top_k_per_row_decode is theirs and not vars(layer.impl)


def lightning_leaves_a_batch_with_several_states():
    layer, rope = object.__new__(BailingMoELinearAttention), object.__new__(RotaryEmbedding)
    vars(rope).update(cos_sin_cache=randn(4, 8))
    vars(layer).update(
        rotary_emb=rope, linear_rope=True, head_dim=128, g_norm=Has(), use_qk_norm=False,
        tp_slope=randn(2), prefix="linear",
    )  # fmt: skip
    config = Has(compilation_config=Has(static_forward_context={"linear": layer}))
    installation = Installation("linear_attention", PASSES["linear_attention"].takeovers)
    installation.advance(Stage.READY, Place(torch.device(DEVICE), True, config))
    assert str(installation.report) == "fused: linear_attention x1", installation.report
    batch = filled(lightning._METADATA, num_accepted_tokens=1)
    with (
        override_forward_context(Has(attn_metadata={"linear": batch})),
        mock.patch.object(layer._forward, "theirs") as theirs,
    ):
        layer._forward(None, None, None)
    theirs.assert_called_once()


def each_router_is_known():
    """On a GPU this also compares vLLM's own kernels with our reference."""
    sizes = Has(num_logical_experts=64, hidden_dim=32, in_dtype=torch.bfloat16)
    bias = torch.nn.Parameter(0.2 * randn(64, dtype=torch.float32))
    biased = {"e_score_correction_bias": bias, "routed_scaling_factor": 2.5}
    for scoring in ("softmax", "sigmoid"):
        for renormalize in (False, True):
            options = {"scoring_func": scoring, "renormalize": renormalize}
            for router in (
                fused_topk_router.FusedTopKRouter(6, 64, **options),
                fused_topk_bias_router.FusedTopKBiasRouter(6, 64, **options, **biased),
                grouped_topk_router.GroupedTopKRouter(6, 64, 1, 1, **options),
                grouped_topk_router.GroupedTopKRouter(6, 64, 8, 3, **options),
                grouped_topk_router.GroupedTopKRouter(6, 64, 8, 3, **options, **biased),
            ):
                runner = Has(router=router, moe_config=sizes)
                reason = routers._unsupported_router(runner, torch.device(DEVICE))
                assert reason is None, (reason, vars(router))


def a_broken_summary_stops_no_worker():
    compilation = CompilationConfig(mode=3, backend="inductor", custom_passes=["qk_norm_rope"])
    config = Has(
        compilation_config=compilation,
        model_config=Has(enforce_eager=True),
        parallel_config=Has(prefill_context_parallel_size=1),
        attention_config=None,
    )
    steps = dict.fromkeys(("load_model", "compile_or_warm_up_model", "shutdown"), lambda: "done")
    wrapper = Has(vllm_config=config, worker=Has(), **steps)
    start_up.StartUp(wrapper)
    with mock.patch.object(summary, "logger") as logger:  # This config cannot be hashed.
        assert [getattr(wrapper, step)() for step in steps] == ["done"] * 3
    assert "could not make its summary" in logger.warning.call_args.args[0]


def an_earlier_engine_does_not_count_as_this_one():
    """vLLM's counters run on through all engines of a process."""
    for builds_compiled in (False, True):
        compilation = CompilationConfig(mode=3, backend="inductor", custom_passes=["qk_norm_rope"])
        config = Has(
            compilation_config=compilation,
            model_config=Has(enforce_eager=False),
            parallel_config=Has(prefill_context_parallel_size=1),
            attention_config=None,
        )

        def load_model(models=int(builds_compiled)):
            compilation_counter.num_models_seen += models

        steps = {"load_model": load_model, "compile_or_warm_up_model": int, "shutdown": int}
        wrapper = Has(vllm_config=config, worker=Has(device=None, model_runner=None), **steps)
        with (
            mock.patch.multiple(compilation_counter, num_models_seen=1, num_aot_artifacts_loaded=1),
            mock.patch.object(start_up.engines, "why_not", lambda *_: "it is not traced"),
            mock.patch.object(start_up.PluginPass, "build"),
            mock.patch.object(start_up.warm_up, "is_wanted", lambda *_: False),
            mock.patch.object(releases, "repair"),
            mock.patch.object(caching, "aot_compile_hash_factors", lambda config: []),
            mock.patch.object(summary, "logger") as logger,
        ):
            started = start_up.StartUp(wrapper)
            wrapper.load_model()
            wrapper.compile_or_warm_up_model()
        assert started.is_compiled == builds_compiled
        assert ("it is not traced" in str(logger.mock_calls)) != builds_compiled, logger.mock_calls


if __name__ == "__main__":
    for name in ("flash_attn_varlen_func", "get_scheduler_metadata"):  # Only a GPU has these.
        vars(fa_utils).setdefault(name, None)
    with torch.no_grad():
        each_field_is_known_or_left()
        each_dense_signature_is_known()
        each_latent_backend_is_taken()
        cuda_graphs_lower_the_limit_on_latent_decodes()
        the_indexer_gets_its_top_k_back()
        lightning_leaves_a_batch_with_several_states()
        mixers.check_all()
        each_router_is_known()
        assert _FLOAT16_NOT_SUPPORTED_MODELS.keys() <= set(_NEVER_HALF)
        a_broken_summary_stops_no_worker()
        an_earlier_engine_does_not_count_as_this_one()
    print("all agree")
