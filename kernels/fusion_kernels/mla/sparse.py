"""`fusion.mla_sparse`: each query token attends to the cache slots that it names."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fusion_kernels.attention.base import UNLIMITED
from fusion_kernels.attention.config import AttentionConfig
from fusion_kernels.attention.dense import Attention, even_splits
from fusion_kernels.attention.ragged import check_indices, contiguous_rows
from fusion_kernels.mla.base import PagedLatentOp
from fusion_kernels.mla.config import LatentSizes, latent_config
from fusion_kernels.runtime.kv_cache import INDEX_DTYPES
from fusion_kernels.runtime.launch import Plan, cdiv
from fusion_kernels.runtime.op import Empty, register, require, widen


@register
@dataclass
class MlaSparse(PagedLatentOp):
    """Returns the output, the largest score and the log-sum-exp, for decode and prefill alike."""

    schema = (
        "mla_sparse(Tensor q, Tensor q_rope, Tensor cache, Tensor indices, float? scale=None, "
        "Tensor? lengths=None, Tensor? cache_scale=None) -> (Tensor, Tensor, Tensor)"
    )

    indices: Tensor
    lengths: Tensor | None

    def check(self) -> None:
        self.check_queries("tokens")
        self.check_cache()
        tokens, indices = self.q.shape[0], self.indices
        fits = indices.dim() == 2 and indices.shape[0] == tokens and indices.dtype in INDEX_DTYPES
        message = "indices must be int32 or int64 with a row for each of {} tokens, not {} {}"
        require(fits, message, tokens, indices.dtype, indices.shape)
        require(self.cache.shape[:2].numel() < 2**31, "the cache has 2**31 slots or more")
        if self.lengths is not None:
            check_indices("lengths", self.lengths, tokens)

    def outputs(self, empty: Empty) -> tuple[Tensor, Tensor, Tensor]:
        peaks, lse = (empty(self.q.shape[:2], torch.float32) for _ in range(2))
        return empty(self.q.shape, self.q.dtype), peaks, lse

    def reference(self) -> tuple[Tensor, Tensor, Tensor]:
        q, indices, (blocks, page, _) = widen(self.whole_queries()), self.indices, self.cache.shape
        named = (indices >= 0) & (indices < blocks * page)
        if self.lengths is not None:
            named &= torch.arange(indices.shape[1], device=q.device) < self.lengths[:, None]
        slots = indices * named
        keys = self.unpacked(self.cache[slots // page, slots % page]).to(q.dtype)
        keys, hidden = keys.masked_fill(~named[..., None], 0), ~named[:, None]
        scores = (q @ keys.mT * self.factor).masked_fill(hidden, -math.inf)
        out = scores.softmax(-1).masked_fill(hidden, 0) @ keys[..., : self.widths[0]]
        peaks = torch.nn.functional.pad(scores, (1, 0), value=-math.inf).amax(-1)
        return out.to(self.q.dtype), peaks, scores.logsumexp(-1)

    def launch(
        self, plan: Plan, config: AttentionConfig | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """To the kernel, each token is a batch row whose block table names single slots."""
        self.check_card(plan.card)
        out, peaks, lse = self.outputs(plan.empty)
        (tokens, heads, _), cache, count = self.q.shape, self.cache, self.indices.shape[1]
        if tokens == 0:
            return out, peaks, lse
        sizes = LatentSizes(heads, tokens, self.q.itemsize, cache.itemsize == 1)
        config = config or latent_config(sizes, plan.card)
        tiles = tokens * cdiv(heads, config.block_rows)
        splits, indices = even_splits(config, tiles, count), contiguous_rows(plan, self.indices)
        by_token = {"q": self.q, "q_rope": self.q_rope, "out": out}
        Attention.bind(self.q, cache, cache, scale=self.factor).launch_kernel(
            plan,
            config,
            tiles * splits,
            tiles * splits if splits > 1 else 0,
            **self.cache_arguments(),
            **{
                f"{name}_strides": (x.stride(0), 0, *x.stride()[1:]) for name, x in by_token.items()
            },
            **{f"{name}_strides": (0, 0, *cache.stride()[1:]) for name in "kv"},
            **{f"{name}_BLOCK": cache.stride(0) for name in "KV"},
            out=out,
            lse=lse,
            peaks=peaks,
            block_table=indices,
            table_stride=indices.stride(0),
            key_lengths=None if self.lengths is None else contiguous_rows(plan, self.lengths),
            requests=tokens,
            tokens=1,
            capacity=count,
            last_block=len(cache) - 1,
            behind=UNLIMITED,
            ahead=UNLIMITED,
            slots=splits,
            KV_HEADS=1,
            PAGE=cache.shape[1],
            SPARSE=True,
        )
        return out, peaks, lse
