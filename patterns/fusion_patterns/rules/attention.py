"""repeat_kv, then SDPA or a spelled-out softmax(q @ k.T) @ v  ->  fusion.attention"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.attention.dense import Attention
from fusion_kernels.cards.problem import Baseline
from fusion_patterns.engine.target import Target, may_guard
from fusion_patterns.engine.views import permuted
from fusion_patterns.graph.nodes import same_shape, same_size, shape, value
from fusion_patterns.idioms.attention.mask_ranges import WAS
from fusion_patterns.idioms.attention.operands import as_4d_mask
from fusion_patterns.idioms.attention.terms import SWAP, attention, attention_by_mm, replaced_by
from fusion_patterns.rule import Match, Rule


class AttentionFusionPattern(Rule):
    name = "attention"

    def get_inputs(self) -> list[Tensor]:
        q, k, v = (torch.randn(1, heads, tokens, 16) for heads, tokens in ((4, 1), (2, 9), (2, 9)))
        return [q.bfloat16(), k.bfloat16(), v.bfloat16(), torch.arange(9).view(1, 1, 1, 9) < 6]

    def pattern(
        self, q: Any, k: Any, v: Any, mask: Any = None, scale: Any = None, causal: Any = False,
        softcap: Any = None, sinks: Any = None,
    ) -> Any:  # fmt: skip
        return attention(q, k, v, mask, scale, causal, softcap, sinks)

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, found, k = match.rewriter, match.found, match.k
        mask = match.mask and as_4d_mask(rewriter, match.mask, shape(k)[2])
        fused = rewriter.emit_op(
            Attention, q=permuted(rewriter, match.q, SWAP), k=k, v=match.v, mask=mask,
            scale=match.scale, causal=found.causal, softcap=match.softcap, sinks=match.sinks,
        )  # fmt: skip
        fused.meta[WAS] = found.is_library_call, not same_shape(shape(k), shape(found.k))
        return replaced_by(rewriter, found.result, fused)

    def unprofitable(self, node: Node, target: Target) -> str | None:
        call = Attention.bind(*map(value, node.args), **torch.fx.map_arg(node.kwargs, value))  # type: ignore[arg-type]
        was_library_call, was_repeated = node.meta[WAS]
        return target.loses(
            "attention",
            Baseline.SDPA if was_library_call else Baseline.INDUCTOR,
            call.q.shape[1] * (call.q.shape[2] // call.k.shape[1]),
            requests=call.q.shape[0],
            dtype=call.q.dtype,
            widths=tuple(int(x.shape[3]) if may_guard(x.shape[3]) else 0 for x in (call.q, call.v)),
            strided=not all(same_size(x.stride(3), 1) for x in (call.q, call.k, call.v)),
            mask=None if call.mask is None else call.mask.dtype,
            repeats_kv=was_repeated,
        )


class OneHeadAttentionPattern(AttentionFusionPattern):
    """With one head at batch 1 the products are `mm`s, which `fused_linear` would take."""

    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(1, 1, tokens, 16).bfloat16() for tokens in (3, 9, 9)]

    def pattern(  # type: ignore[override]
        self, q: Any, k: Any, v: Any, mask: Any = None, scale: Any = None, softcap: Any = None,
        sinks: Any = None,
    ) -> Any:  # fmt: skip
        return attention_by_mm(q, k, v, mask, scale, softcap, sinks)
