"""`fusion.rope_kv_cache`: `qk_norm_rope` that also stores k and v in a KV cache, in place."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusion_kernels.rope.kernel import NO_CACHE
from fusion_kernels.rope.qk_norm_rope import (
    LAST_QK_OPTIONS_SCHEMA,
    MAX_HEAD_DIM,
    OPTIONS_SCHEMA,
    QKNormRope,
)
from fusion_kernels.runtime.kv_cache import check_cache, check_slots, places_of, write
from fusion_kernels.runtime.launch import next_power_of_2
from fusion_kernels.runtime.op import Empty, register, require, require_float
from fusion_kernels.runtime.rows import strides_of


@register
@dataclass
class RopeKVCache(QKNormRope):
    """Returns q, and k unless `return_k` is false. `docs/ops.md` describes the arguments."""

    schema = (
        "rope_kv_cache(Tensor q, Tensor k, Tensor v, Tensor cos, Tensor sin, Tensor(a!) k_cache, "
        f"Tensor(b!) v_cache, Tensor? slots, {OPTIONS_SCHEMA}, bool paged=False, "
        "Tensor? k_scale=None, Tensor? v_scale=None, bool return_k=True, "
        f"{LAST_QK_OPTIONS_SCHEMA}) -> (Tensor, Tensor)"
    )

    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor | None
    paged: bool
    k_scale: Tensor | None
    v_scale: Tensor | None
    return_k: bool

    def check(self) -> None:
        super().check()
        k, v = self.k, self.v
        require_float(v=v)
        require(v.shape[:-1] == k.shape[:-1], "v {} does not go with k {}", v.shape, k.shape)
        require(v.shape[-1] <= MAX_HEAD_DIM, "v's head_dim is above {}", MAX_HEAD_DIM)
        check_cache("k", k, self.k_cache, self.k_scale)
        check_cache("v", v, self.v_cache, self.v_scale)
        shapes = self.k_cache.shape, self.v_cache.shape
        require(shapes[0][:3] == shapes[1][:3], "k_cache is {} but v_cache is {}", *shapes)
        check_slots("k", k, self.k_cache, self.slots, self.paged)

    def outputs(self, empty: Empty) -> tuple[Tensor, Tensor]:
        k_shape = self.k.shape if self.return_k else (0,)
        return empty(self.q.shape, self.dtype), empty(k_shape, self.k_dtype or self.dtype)

    def reference(self) -> tuple[Tensor, Tensor]:
        q, k = super().reference()
        if self.slots is not None and self.k_cache.shape[2] > 0:
            places = places_of(k, self.k_cache, self.slots, self.paged, self.check_indices)
            write(k, self.k_cache, self.k_scale, places)
            write(self.v, self.v_cache, self.v_scale, places)
        return q, k if self.return_k else k.new_empty(0)

    def _cache_arguments(self) -> dict[str, Any]:
        if (slots := self.slots) is None or self.k_cache.shape[2] == 0:
            return NO_CACHE
        return {
            "v": self.v,
            "k_cache": self.k_cache,
            "v_cache": self.v_cache,
            "slots": slots,
            "k_scale": self.k_scale,
            "v_scale": self.v_scale,
            "slot_count": slots.shape[-1] if slots.dim() else 0,
            "cache_blocks": self.k_cache.shape[0],
            "cache_size": self.k_cache.shape[2],
            "v_strides": strides_of(self.v, 4),
            "k_cache_strides": strides_of(self.k_cache, 4),
            "v_cache_strides": strides_of(self.v_cache, 4),
            "slot_strides": strides_of(slots, 2),
            "scale_strides": (*strides_of(self.k_scale, 1), *strides_of(self.v_scale, 1)),
            "PAGE": self.k_cache.shape[2] if self.paged else None,
            "CONSECUTIVE": slots.dim() == 0,
            "K_DTYPE": str(self.k_dtype or self.dtype),
            "V_DIM": self.v.shape[-1],
            "BLOCK_V": next_power_of_2(self.v.shape[-1]),
        }
