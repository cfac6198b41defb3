"""What the attention ops share: their checks, their definition, and launching the kernel."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.attention.config import AttentionConfig
from fusion_kernels.attention.kernel import attention_kernel
from fusion_kernels.attention.rows import STATE_PADDING
from fusion_kernels.runtime.launch import Plan, next_power_of_2
from fusion_kernels.runtime.op import Op, require, require_float, widen
from fusion_kernels.runtime.rows import strides_of

MAX_HEAD_DIM = 512
UNLIMITED = 2**29
"""Further than any key is from a query, and safe to add to a position in 32 bits."""

_ABSENT: dict[str, Any] = {
    **dict.fromkeys(("lse", "query_starts", "key_starts", "key_lengths", "block_table", "PAGE")),
    **dict.fromkeys(("mask", "ranges", "range_strides", "mask_keys", "mask_step", "MASK_UNIT")),
    **dict.fromkeys(("mask_batch", "mask_token", "mask_head", "MASK_SUFFICES", "MASK_SHARED")),
    **dict.fromkeys(("slopes", "q_scale", "k_scale", "v_scale")),
    **dict.fromkeys(("static_scale", "out_scales", "out_scale_strides", "SCHEME")),
    **dict.fromkeys(("q_rope", "peaks")),
    **dict.fromkeys(("last_block", "table_stride", "rows_above", "BLOCK_REQUESTS", "V_START"), 0),
    "rows_up_to": UNLIMITED,
    **dict.fromkeys(("NATURAL", "EARLY", "EVEN_WAVES", "SPARSE"), False),
}


@dataclass
class AttentionOp(Op):
    """q is [..., tokens, heads, head_dim]. Consecutive heads share a head of keys and values."""

    q: Tensor
    scale: float | None
    causal: bool
    softcap: float | None
    sinks: Tensor | None

    @property
    def factor(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale

    def check_heads(self, kv_heads: int, k_dim: int, v_dim: int) -> None:
        heads, head_dim = self.q.shape[-2:]
        message = "{} heads of q cannot be grouped over {} heads of keys"
        require(heads > 0 and kv_heads > 0 and heads % kv_heads == 0, message, heads, kv_heads)
        require(k_dim == head_dim, "q's head size is {} but the keys' is {}", head_dim, k_dim)
        for size in (head_dim, v_dim):
            require(0 < size <= MAX_HEAD_DIM, "head size {} is not in 1..{}", size, MAX_HEAD_DIM)
        require(math.isfinite(self.factor), "scale must be finite, not {}", self.scale)
        message = "softcap must be positive and finite, not {}"
        require(self.softcap is None or 0 < self.softcap < math.inf, message, self.softcap)
        self.check_per_head(sinks=self.sinks)

    def check_per_head(self, **vectors: Tensor | None) -> None:
        require_float(**vectors)
        heads = self.q.shape[-2]
        for name, vector in vectors.items():
            if vector is not None:
                message = "{} must have one value for each of {} heads, not shape {}"
                require(vector.shape == (heads,), message, name, heads, vector.shape)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The definition: the output and the log-sum-exp, on [..., heads, tokens, channels]."""
        k, v = (widen(x).repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        scores = widen(q) @ k.mT * self.factor
        if self.softcap is not None:
            scores = (scores / self.softcap).tanh() * self.softcap
        if bias is not None:
            scores = scores + bias
        hidden = hidden.expand_as(scores)
        sinks = scores.new_full((), -math.inf) if self.sinks is None else self.sinks[:, None, None]
        sinks = sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)
        scores = torch.cat((scores.masked_fill(hidden, -math.inf), sinks), -1)
        weights = scores.softmax(-1)[..., :-1].masked_fill(hidden, 0)
        return weights @ v.masked_fill(hidden.all(-2)[..., None], 0), scores.logsumexp(-1)

    def launch_kernel(
        self,
        plan: Plan,
        config: AttentionConfig,
        items: int,
        split_items: int,
        kernel: Any = attention_kernel,
        /,
        **arguments: Any,
    ) -> None:
        """`items` programs for each head of keys. The first `split_items` may need merging.

        If requests are alike and have one split each, the merge is compiled but not launched.
        """
        arguments = _ABSENT | arguments
        kv_heads, head_dim, q_rope = arguments["KV_HEADS"], self.q.shape[-1], arguments["q_rope"]
        v_dim = (arguments["v"] if q_rope is None else q_rope).shape[-1]
        for name, x in (("q", self.q), ("q_rope", q_rope), ("out", arguments["out"])):
            arguments.setdefault(f"{name}_strides", None if x is None else strides_of(x, 4))
        arguments.setdefault("tokens", self.q.shape[-3])
        block_v, programs = max(next_power_of_2(v_dim), 16), items * kv_heads
        partial = None
        if split_items:
            width = max(next_power_of_2(head_dim if q_rope is not None else v_dim), 16)
            states = split_items * kv_heads * (1 if kernel is attention_kernel else 2)
            shape = (states, config.block_rows, width + STATE_PADDING.value)
            partial = plan.empty(shape, torch.float32)
        vectors = [self.sinks, *map(arguments.get, ("slopes", "q_scale", "k_scale", "v_scale"))]
        for name in "kv":
            block_step, _, slot_step, _ = arguments[f"{name}_strides"]
            arguments.setdefault(f"{name.upper()}_BLOCK", block_step if arguments["PAGE"] else 0)
            arguments[f"{name.upper()}_SLOT"] = slot_step
        arguments.update(
            q=self.q,
            partial=partial,
            sinks=self.sinks,
            vector_strides=tuple(strides_of(vector, 1)[0] for vector in vectors),
            scale=float(self.factor),
            softcap=None if self.softcap is None else float(self.softcap),
            GROUP=self.q.shape[-2] // kv_heads,
            HEAD_DIM=head_dim,
            V_DIM=v_dim,
            BLOCK_ROWS=config.block_rows,
            BLOCK_KEYS=config.block_keys,
            BLOCK_HEAD=max(next_power_of_2(head_dim), 16),
            BLOCK_V=block_v,
            MAX_SPLITS=config.max_splits if split_items else 1,
            MIN_TILES=config.min_tiles,
            MASK_STAGES=config.mask_stages,
            INTERIOR=config.interior,
            NATURAL=arguments["NATURAL"] or self.q.dtype == torch.float32,
        )
        arguments = {name: arguments[name] for name in kernel.arg_names if name in arguments}
        registers = {"maxnreg": config.registers} if config.registers else {}
        plan.kernel(
            kernel, programs + 1, config.overlap, **arguments, **registers, MERGE=False,
            MERGE_ROWS=0, MERGE_SPLITS=0, MERGE_SHARES=1, PREFETCH=config.prefetch,
            num_warps=config.num_warps, num_stages=config.num_stages,
        )  # fmt: skip
        if partial is None:
            return
        arguments.update(
            MERGE=True, MERGE_ROWS=config.merge_rows, MERGE_SPLITS=config.merge_splits,
            MERGE_SHARES=config.merge_shares, PREFETCH=0, num_warps=config.merge_warps,
        )  # fmt: skip
        if arguments["BLOCK_REQUESTS"] == 0 and arguments["slots"] == 1:
            plan.prepare(kernel, **arguments)
        else:
            plan.kernel(kernel, split_items * kv_heads * config.merge_shares + 1, **arguments)
