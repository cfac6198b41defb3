"""`fusion.mla_decode`: attention over a paged cache of latents."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusion_kernels.attention.config import AttentionConfig
from fusion_kernels.attention.ragged import MAX_REQUESTS, PagedAttention, check_indices, check_table
from fusion_kernels.mla.base import PagedLatentOp
from fusion_kernels.mla.config import LatentSizes, latent_config
from fusion_kernels.runtime.launch import Plan
from fusion_kernels.runtime.op import Empty, register, require, widen


@register
@dataclass
class MlaDecode(PagedLatentOp):
    """Returns the output and the log-sum-exp. `docs/ops.md` describes the arguments."""

    schema = (
        "mla_decode(Tensor q, Tensor q_rope, Tensor cache, Tensor block_table, Tensor key_lengths, "
        "Tensor? query_starts=None, float? scale=None, bool causal=True, int? max_query_len=None, "
        "Tensor? cache_scale=None, bool settled_tables=False) -> (Tensor, Tensor)"
    )

    block_table: Tensor
    key_lengths: Tensor
    query_starts: Tensor | None
    causal: bool
    max_query_len: int | None
    settled_tables: bool

    def check(self) -> None:
        self.check_queries("tokens")
        self.check_cache()
        check_indices("key_lengths", self.key_lengths)
        tokens, requests, longest = self.q.shape[0], self.key_lengths.shape[0], self.max_query_len
        require(requests <= MAX_REQUESTS, "it takes at most {} requests", MAX_REQUESTS)
        check_table(self.block_table, requests)
        require(longest is None or longest > 0, "max_query_len must be positive, not {}", longest)
        if self.query_starts is not None:
            check_indices("query_starts", self.query_starts, requests + 1)
        else:
            message = "without query_starts, {} tokens must divide evenly among {} requests"
            require(tokens % requests == 0 if requests else tokens == 0, message, tokens, requests)

    def outputs(self, empty: Empty) -> tuple[Tensor, Tensor]:
        return empty(self.q.shape, self.q.dtype), empty(self.q.shape[:2], torch.float32)

    def _as_paged(self, q: Tensor, cache: Tensor, starts: Tensor | None) -> PagedAttention:
        even = len(q) // max(len(self.key_lengths), 1) if self.query_starts is None else None
        return PagedAttention.bind(
            q, cache[:, None], cache[:, None, :, : self.widths[0]], self.block_table, starts,
            self.key_lengths, self.factor, self.causal, max_query_len=even or self.max_query_len,
            return_lse=True, settled_tables=self.settled_tables,
        )  # fmt: skip

    def reference(self) -> tuple[Tensor, Tensor]:
        q, starts, requests = widen(self.whole_queries()), self.query_starts, len(self.key_lengths)
        if starts is None:
            starts = torch.arange(requests + 1) * (len(q) // max(requests, 1))
        out, lse = self._as_paged(q, self.unpacked(self.cache).to(q.dtype), starts).reference()
        return out.to(self.q.dtype), lse

    def launch(self, plan: Plan, config: AttentionConfig | None = None) -> tuple[Tensor, Tensor]:
        self.check_card(plan.card)
        out, lse = self.outputs(plan.empty)
        paged = self._as_paged(self.q, self.cache, self.query_starts)
        (tokens, heads, _), sizes = self.q.shape, (self.q.itemsize, self.cache.itemsize == 1)
        rows = heads * min(paged.max_query_len or tokens, tokens)
        config = config or latent_config(LatentSizes(rows, paged.requests, *sizes, True), plan.card)
        paged.launch_into(plan, config, out, lse, **self.cache_arguments())
        return out, lse
