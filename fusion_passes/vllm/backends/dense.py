"""Our kernels as a complete attention backend for vLLM: `attention_backend="CUSTOM"`.

It takes its cache layout and its metadata from vLLM's Triton backend, which needs no planning on
the host either. What the kernels lack is refused at start-up.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionMetadataBuilder,
)

from fusion_kernels.attention.config import WIDE_HEAD
from fusion_kernels.attention.ragged import VarlenAttention
from fusion_kernels.attention.write_kv_cache import WriteKVCache
from fusion_kernels.runtime.op import FP8
from fusion_passes.vllm.paged_attention import (
    FP8_CACHES,
    PLAIN_CACHES,
    attend,
    lacks_fp8,
    open_cache,
    window_of,
)


def refuse(wanted: dict[str, Any]) -> None:
    if lacking := [feature for feature, is_wanted in wanted.items() if is_wanted]:
        raise ValueError(
            f"the fusion-passes attention backend does not support {', '.join(lacking)}; leave "
            "attention_backend out, and custom_passes will use our kernels where it can"
        )


def has_fp8() -> bool:
    return lacks_fp8(torch.device(current_platform.device_type)) is None


class FusionAttentionImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        refuse(
            {
                "context parallelism": self.total_cp_world_size > 1,
                "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
                "an FP8 cache below sm_89": kv_cache_dtype in FP8_CACHES and not has_fp8(),
                **{
                    name: value is not None and value is not False for name, value in others.items()
                },
            }
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.logits_soft_cap, self.sinks = float(scale), logits_soft_cap, sinks
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes).float()
        self.has_cache = attn_type not in ("encoder", "encoder_only")
        config = get_current_vllm_config_or_none()
        self.longest_decode = 1 + (config.num_speculative_tokens if config else 0)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        """What vLLM's `fuse_attn_quant` asks before it hands `forward` an `output_scale`."""
        is_plain = quant_key == kFp8StaticTensorSym and quant_key.dtype == FP8
        return self.has_cache and is_plain and has_fp8()

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(query.device)
        if attn_metadata is None:  # A profiling run.
            return output.zero_()
        longest = attn_metadata.max_query_len
        if longest > self.longest_decode:  # Treating all prefills alike leaves less to compile.
            longest = query.shape[0]
        if self.has_cache:
            attend(
                layer,
                query,
                kv_cache,
                attn_metadata,
                output,
                self.alibi_slopes,
                longest,
                output_scale,
            )
            return output
        starts = attn_metadata.query_start_loc
        result, _ = VarlenAttention.run(
            query, key, value, starts, starts, self.scale, False, window_of(self, attn_metadata),
            self.logits_soft_cap or None, self.alibi_slopes, self.sinks, longest,
        )  # fmt: skip
        return output.copy_(result)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.has_cache:
            k, v, *scales = open_cache(layer, kv_cache, (key.shape[-1], value.shape[-1]))
            WriteKVCache.run(key, value, k, v, slot_mapping, *scales)


class FusionAttentionMetadataBuilder(TritonAttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: Any, vllm_config: Any, device: Any) -> None:
        model, stored = vllm_config.model_config, kv_cache_spec.dtype
        refuse(
            {
                "R-SWA": model.rswa_window,
                "diffusion models": model.is_diffusion,
                "values of another size than keys": (
                    getattr(kv_cache_spec, "head_size_v", None)
                    not in (None, kv_cache_spec.head_size)
                ),
                "a cache of another 16-bit dtype than the model's": (
                    stored.itemsize == 2 and stored != model.dtype
                ),
            }
        )
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)


_LACKING: Any = classmethod(lambda cls: False)


class FusionAttentionBackend(TritonAttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[Any]] = [*PLAIN_CACHES, *FP8_CACHES]
    supports_mm_prefix = supports_alibi_sqrt = supports_rswa = _LACKING
    supports_batch_invariance = _LACKING

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> Any:
        return FusionAttentionImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return FusionAttentionMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= WIDE_HEAD
