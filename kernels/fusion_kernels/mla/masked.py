"""`fusion.mla_attention`: latent attention for requests of equal size, with any mask."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fusion_kernels.attention.config import AttentionConfig
from fusion_kernels.attention.dense import Attention
from fusion_kernels.mla.base import LatentOp
from fusion_kernels.mla.config import LatentSizes, latent_config
from fusion_kernels.runtime.launch import Plan
from fusion_kernels.runtime.op import Empty, register, require


@register
@dataclass
class MlaAttention(LatentOp):
    """Returns [batch, queries, heads, latent]. `docs/ops.md` describes the arguments."""

    schema = (
        "mla_attention(Tensor q, Tensor q_rope, Tensor latent, Tensor k_rope, Tensor? mask=None, "
        "float? scale=None, bool causal=False, Tensor? ranges=None, bool settled_ranges=False) "
        "-> Tensor"
    )

    latent: Tensor
    k_rope: Tensor
    mask: Tensor | None
    causal: bool
    ranges: Tensor | None
    settled_ranges: bool

    def _as_dense(self, q: Tensor, k: Tensor, v: Tensor) -> Attention:
        return Attention.bind(
            q, k, v, self.mask, self.factor, self.causal, ranges=self.ranges,
            settled_ranges=self.settled_ranges,
        )  # fmt: skip

    def check(self) -> None:
        self.check_queries("batch", "queries")
        batch, keys = self.q.shape[0], self.latent.shape[2:3]
        for name, width in zip(("latent", "k_rope"), self.widths, strict=True):
            x, message = getattr(self, name), "{} must be [{}, 1, keys, {}], not {}"
            require(
                x.shape == (batch, 1, *keys, width) and keys, message, name, batch, width, x.shape
            )
            require(x.dtype == self.q.dtype, "q is {} but {} is {}", self.q.dtype, name, x.dtype)
        self._as_dense(self.q, self.latent, self.k_rope).check_masking()

    def outputs(self, empty: Empty) -> Tensor:
        return empty(self.q.shape, self.q.dtype)

    def reference(self) -> Tensor:
        keys = torch.cat((self.latent, self.k_rope), -1)
        return self._as_dense(self.whole_queries(), keys, self.latent).reference()

    def launch(self, plan: Plan, config: AttentionConfig | None = None) -> Tensor:
        out, (batch, queries, heads, _) = self.outputs(plan.empty), self.q.shape
        if config is None:
            sizes = LatentSizes(queries * heads, batch, self.q.itemsize)
            config = replace(latent_config(sizes, plan.card), prefetch=0)
        dense = self._as_dense(self.q, self.latent, self.k_rope)
        dense.launch_into(plan, config, out, q_rope=self.q_rope)
        return out
