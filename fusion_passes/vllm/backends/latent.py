"""Our kernels as vLLM's backend for dense latent attention.

As with every such backend, prefills expand their latents and go to vLLM's choice of prefill kernel.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf

from fusion_kernels.mla.config import MAX_LATENT, MAX_ROPE
from fusion_passes.vllm import releases
from fusion_passes.vllm.backends.dense import has_fp8, refuse
from fusion_passes.vllm.paged_attention import FP8_CACHES, PLAIN_CACHES
from fusion_passes.vllm.rules.latent_cache import store_latents
from fusion_passes.vllm.takeovers.latent_decodes import attend

_LONGEST_DECODE = 16


class FusionMlaImpl(MLACommonImpl):
    def __init__(self, **options: Any) -> None:
        config, stored = get_current_vllm_config(), options["kv_cache_dtype"]
        parallel, rope = config.parallel_config, options["qk_rope_head_dim"]
        extras = ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks")
        refuse(
            {
                "context parallelism": (
                    parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
                    > 1
                ),
                "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
                "an FP8 cache below sm_89": stored in FP8_CACHES and not has_fp8(),
                f"a latent above {MAX_LATENT}": options["kv_lora_rank"] > MAX_LATENT,
                f"{rope} rotated channels": not 0 < rope <= MAX_ROPE,
                "a cache of another 16-bit dtype than the model's": (
                    stored in PLAIN_CACHES[1:]
                    and getattr(torch, stored) != config.model_config.dtype
                ),
                **{name: options.get(name) is not None for name in extras},
            }
        )
        super().__init__(**options)
        self.supports_quant_query_input = False
        self.speculated = 1 + config.num_speculative_tokens

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, ...], cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor]:
        if isinstance(q, Tensor):
            q = q.split((self.kv_lora_rank, self.qk_rope_head_dim), -1)
        longest = attn_metadata.max_query_len
        if longest > self.speculated:  # Treating all other batches alike leaves less to compile.
            longest = max(_LONGEST_DECODE, self.speculated)
        return attend(layer, q[0], q[1], cache, attn_metadata, longest)

    def do_kv_cache_update(
        self,
        latent: Tensor,
        k_rope: Tensor,
        cache: Tensor,
        slots: Tensor,
        stored: str,
        scale: Tensor,
        *_: Any,
    ) -> None:
        if cache.numel():
            is_fp8 = stored in FP8_CACHES
            store_latents(latent, k_rope.squeeze(1), cache, slots.flatten(), is_fp8, scale)


class FusionMlaMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = _LONGEST_DECODE

    def build(self, *args: Any, **kwargs: Any) -> Any:
        metadata = super().build(*args, **kwargs)
        releases.repair("latent_metadata")(metadata)
        return metadata


class FusionMlaBackend(MLACommonBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar[list[Any]] = [*PLAIN_CACHES, *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> Any:
        return FusionMlaImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return FusionMlaMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(*spec: Any) -> list[Any]:
        return [MultipleOf(16)]
