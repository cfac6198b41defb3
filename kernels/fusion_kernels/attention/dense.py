"""`fusion.attention`: requests of equal size, with any mask, as over a static cache."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.attention import library
from fusion_kernels.attention.base import UNLIMITED, AttentionOp
from fusion_kernels.attention.config import AttentionConfig, AttentionSizes, attention_config
from fusion_kernels.attention.mask_ranges import MaskRanges, check_mask, hidden, unit_of
from fusion_kernels.cards.card import Card
from fusion_kernels.cards.problem import DECODE_ROWS
from fusion_kernels.runtime.launch import Plan, cdiv
from fusion_kernels.runtime.op import Empty, register, require, require_float
from fusion_kernels.runtime.rows import strides_of

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask=None, float? scale=None, bool causal=False, "
    "float? softcap=None, Tensor? sinks=None, Tensor? ranges=None, bool settled_ranges=False"
)


@register
@dataclass
class Attention(AttentionOp):
    """Returns [batch, queries, heads, v_dim]. `docs/ops.md` describes the arguments."""

    schema = f"attention({SCHEMA}) -> Tensor"

    k: Tensor
    v: Tensor
    mask: Tensor | None
    ranges: Tensor | None
    settled_ranges: bool

    def check(self) -> None:
        q, k, v = self.q, self.k, self.v
        require_float(q=q)
        require(q.dim() == 4, "q must be [batch, queries, heads, head_dim], not {}", q.shape)
        for name, x in (("k", k), ("v", v)):
            message = "{} must be [{}, heads, keys, head_dim], not {}"
            require(x.dim() == 4 and x.shape[0] == q.shape[0], message, name, q.shape[0], x.shape)
            require(x.dtype == q.dtype, "q is {} but {} is {}", q.dtype, name, x.dtype)
        require(k.shape[:3] == v.shape[:3], "k is {} but v is {}", k.shape, v.shape)
        self.check_heads(k.shape[1], k.shape[3], v.shape[3])
        self.check_masking()

    def check_masking(self) -> None:
        q, k, mask, ranges = self.q, self.k, self.mask, self.ranges
        if mask is not None:
            check_mask(mask)
            full = torch.Size((q.shape[0], q.shape[2], q.shape[1], k.shape[2]))
            fits = all(n == m or n == 1 for n, m in zip(mask.shape[:3], full, strict=False))
            message = "mask {} does not broadcast to {} with an entry for each key"
            require(fits and mask.shape[3] == full[3], message, mask.shape, full)
        if ranges is not None:
            fits = mask is not None and ranges.shape == (*mask.shape[:3], 3)
            require(fits and ranges.dtype == torch.int32, "ranges must be mask_ranges(mask)")

    def outputs(self, empty: Empty) -> Tensor:
        return empty((*self.q.shape[:3], self.v.shape[3]), self.q.dtype)

    def reference(self) -> Tensor:
        mask = self.mask
        unseen = self.q.new_ones((self.q.shape[1], self.k.shape[2]), dtype=torch.bool)
        unseen = unseen.triu(1) if self.causal else ~unseen
        if mask is not None:
            unseen = unseen | hidden(mask)
        bias = mask if mask is not None and mask.is_floating_point() else None
        out, _ = self.attend(self.q.transpose(1, 2), self.k, self.v, unseen, bias)
        return out.transpose(1, 2).to(self.q.dtype)

    def launch(self, plan: Plan, config: AttentionConfig | None = None) -> Tensor:
        if config is None and (kernel := self.library_kernel(plan.card)):
            attend = functools.partial(kernel, causal=self.causal, scale=self.scale)
            return plan.call(attend, self.q, self.k, self.v)
        out = self.outputs(plan.empty)
        self.launch_into(plan, config, out)
        return out

    def launch_into(
        self, plan: Plan, config: AttentionConfig | None, out: Tensor, **epilogue: Any
    ) -> None:
        if out.numel() == 0:
            return
        batch, length, heads, head_dim = self.q.shape
        _, kv_heads, keys, v_dim = self.v.shape
        rows, mask, ranges = length * heads // kv_heads, self.mask, self.ranges
        itemsizes = self.q.itemsize, 0 if mask is None else mask.itemsize
        sizes = AttentionSizes(rows, batch * kv_heads, max(head_dim, v_dim), *itemsizes)
        config = config or attention_config(sizes, plan.card)
        if mask is not None and ranges is None:
            ranges = MaskRanges(mask).launch(plan)
        tiles = batch * cdiv(rows, config.block_rows)
        splits = even_splits(config, tiles * kv_heads, keys)
        # A decode's context grows, and must not need another kernel when it does.
        is_decode = rows <= DECODE_ROWS
        may_split = even_splits(config, tiles * kv_heads, UNLIMITED if is_decode else keys) > 1
        self.launch_kernel(
            plan,
            config,
            tiles * splits,
            tiles * splits if may_split else 0,
            k=self.k,
            v=self.v,
            out=out,
            mask=mask,
            ranges=ranges,
            k_strides=strides_of(self.k, 4),
            v_strides=strides_of(self.v, 4),
            range_strides=_by_token(ranges),
            requests=batch,
            capacity=keys,
            behind=UNLIMITED,
            ahead=0 if self.causal else UNLIMITED,
            slots=splits,
            KV_HEADS=kv_heads,
            NATURAL=mask is not None and mask.is_floating_point(),
            EARLY=self.settled_ranges or self.ranges is None,
            **self._mask_arguments(is_decode),
            **epilogue,
        )

    def _mask_arguments(self, is_decode: bool) -> dict[str, Any]:
        if (mask := self.mask) is None:
            return {}
        *strides, step = strides_of(mask.transpose(1, 2), 4)
        sizes, suffices = (*strides, mask.shape[3]), not self.causal
        unit = 1 if is_decode else unit_of(*sizes)
        names = "mask_batch", "mask_token", "mask_head", "mask_keys"
        return {
            **{name: size // unit for name, size in zip(names, sizes, strict=True)},
            "mask_step": step,
            "MASK_UNIT": unit,
            "MASK_SUFFICES": suffices,
            "MASK_SHARED": suffices and is_decode and strides[1:] == [0, 0],
        }

    def library_kernel(self, card: Card) -> library.Kernel | None:
        """cuDNN or FlashAttention, if it takes the call as it is. They are faster for prefills."""
        q, k = self.q, self.k
        is_prefill = q.shape[1] * q.shape[2] // k.shape[1] > DECODE_ROWS
        is_plain = self.mask is None and self.softcap is None and self.sinks is None
        if not (is_prefill and is_plain and q.is_cuda and self.factor > 0):
            return None
        return library.kernel_for(card, q, k, self.v, self.causal)


def even_splits(config: AttentionConfig, tiles: int, keys: int) -> int:
    """Into how many parts to cut the keys of each of `tiles` tiles of rows."""
    most = min(cdiv(keys, config.block_keys) // config.min_tiles, config.max_splits)
    return max(min(config.programs // tiles, most), 1)


def _by_token(x: Tensor | None) -> tuple[int, ...] | None:
    return None if x is None else strides_of(x.transpose(1, 2), 4)
