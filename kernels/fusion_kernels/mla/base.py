"""What the ops of latent attention share. Every head attends to one latent, key and value both."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fusion_kernels.attention.keys import PACKED_GROUP
from fusion_kernels.cards.card import Card
from fusion_kernels.mla.config import MAX_LATENT, MAX_ROPE
from fusion_kernels.runtime.kv_cache import check_scale
from fusion_kernels.runtime.op import FP8, Op, require, require_float, widen


def packed_width(latent: int, rope: int) -> int:
    """The bytes of one token in a packed cache."""
    return latent + 4 * (latent // PACKED_GROUP.value) + 2 * rope


@dataclass
class LatentOp(Op):
    """q is [..., heads, latent], after the keys' up-projection has been folded into it."""

    least_rope: ClassVar[int] = 1

    q: Tensor
    q_rope: Tensor
    scale: float | None

    @property
    def widths(self) -> tuple[int, int]:
        return self.q.shape[-1], self.q_rope.shape[-1]

    @property
    def factor(self) -> float:
        return sum(self.widths) ** -0.5 if self.scale is None else self.scale

    def whole_queries(self) -> Tensor:
        return torch.cat((self.q, self.q_rope), -1)

    def check_queries(self, *axes: str) -> None:
        q, q_rope = self.q, self.q_rope
        require_float(q=q)
        message = "q must be [{}, heads, latent], not {}"
        require(q.dim() == len(axes) + 2 and q.shape[-2] > 0, message, ", ".join(axes), q.shape)
        message = "q {} and q_rope {} may differ only in their width"
        require(q.shape[:-1] == q_rope.shape[:-1], message, q.shape, q_rope.shape)
        require(q.dtype == q_rope.dtype, "q is {} but q_rope is {}", q.dtype, q_rope.dtype)
        bounds = {"q": (1, MAX_LATENT), "q_rope": (self.least_rope, MAX_ROPE)}
        for (name, (least, most)), size in zip(bounds.items(), self.widths, strict=True):
            require(
                least <= size <= most, "{}'s width {} is not in {}..{}", name, size, least, most
            )
        require(math.isfinite(self.factor), "scale must be finite, not {}", self.scale)


@dataclass
class PagedLatentOp(LatentOp):
    """The cache is [blocks, slots, latent then rope], or packed into bytes."""

    least_rope: ClassVar[int] = 0

    cache: Tensor
    cache_scale: Tensor | None

    def check_cache(self) -> None:
        cache, (latent, rope) = self.cache, self.widths
        message = "the cache must be FP8, packed into uint8, or q's {}, not {}"
        require(cache.dtype in (self.q.dtype, FP8, torch.uint8), message, self.q.dtype, cache.dtype)
        is_packed = cache.dtype == torch.uint8
        # DeepSeek-V4.1's rows have as many bytes as ours would, and other scales.
        require(rope > 0 or not is_packed, "a packed cache needs keys with a rotated part")
        width = packed_width(latent, rope) if is_packed else latent + rope
        fits = cache.dim() == 3 and cache.shape[2] == width and cache.numel() > 0
        require(fits, "the cache must be [blocks, slots, {}], not {}", width, cache.shape)
        check_scale("cache", self.cache_scale, 1)
        if is_packed:
            message = "a packed cache needs a latent that is a multiple of {}, not {}"
            require(latent % PACKED_GROUP.value == 0, message, PACKED_GROUP.value, latent)
            steps = (*cache.stride()[:2], cache.storage_offset())
            fits = cache.stride(2) == 1 and all(step % 4 == 0 for step in steps)
            require(fits, "a packed cache's rows must be dense, and start at multiples of 4 bytes")
            require(self.cache_scale is None, "a packed cache holds its own scales")

    def unpacked(self, rows: Tensor) -> Tensor:
        """The values that rows of the cache stand for."""
        if rows.dtype != torch.uint8:
            return widen(rows) if self.cache_scale is None else widen(rows) * self.cache_scale
        latent, rope = self.widths
        parts = rows.split((latent, rows.shape[-1] - latent - 2 * rope, 2 * rope), -1)
        dtypes = (FP8, torch.float32, torch.bfloat16)
        steps, scales, rest = (
            part.clone(memory_format=torch.contiguous_format).view(dtype).float()
            for part, dtype in zip(parts, dtypes, strict=True)
        )
        return torch.cat((steps * scales.repeat_interleave(PACKED_GROUP.value, -1), rest), -1)

    def check_card(self, card: Card) -> None:
        require(
            self.cache.itemsize > 1 or card.has_fp8 or not card.capability,
            "{} has no FP8",
            card.arch,
        )

    def cache_arguments(self) -> dict[str, object]:
        """What tells the attention kernel that both parts of a key lie in one row."""
        return {
            "q_rope": self.q_rope,
            "k": self.cache,
            "v": self.cache,
            "V_START": self.widths[0],
            "k_scale": self.cache_scale,
            "v_scale": self.cache_scale,
        }
