"""state = exp(-slope) * state + k.T @ v; q @ state, for one token  ->  fusion.lightning_step"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.linear_attention.lightning import LightningStep
from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.nodes import is_float_cast, shape, unwidened
from fusion_patterns.idioms.lightning import before_silu, decay, outer, row_times
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import expect, named, sized

_STATE = "batch heads k_dim v_dim"


class LightningStepPattern(Rule):
    name = "linear_attention"
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [*torch.randn(3, 2, 4, 1, 16), torch.randn(2, 4, 16, 16), torch.rand(4, 1, 1)]

    def pattern(self, q: Any, k: Any, v: Any, state: Any, slopes: Any) -> Any:
        old = named(sized(state, _STATE) * sized(decay(slopes), "1 heads 1 1"), "decayed")
        old = expect(old, "the state does not decay by exp(-slope), with one slope for each head")
        new = sized(sized(outer(k, v), _STATE) + old, _STATE)
        return row_times(q, new), new

    def check(self, match: Match) -> None:
        factors = [x for x in map(unwidened, match.decayed.args) if x is not match.state]
        if match.decayed not in match.results[1].args or any(map(is_float_cast, factors)):
            raise Refusal("it rounds to a lower precision on the way")

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, (out, new) = match.rewriter, match.results
        rows, silu = before_silu(rewriter, [match.q, match.k, match.v])
        q, k, v = (
            reshaped(rewriter, x, (match.batch, match.heads, size))
            for x, size in zip(rows, (match.k_dim, match.k_dim, match.v_dim), strict=True)
        )
        # The op keeps its state's dtype, so it takes the state after any widening.
        state = next(x for x in match.decayed.args if unwidened(x) is match.state)
        fused = rewriter.emit_op(
            LightningStep, q=q, k=k, v=v, slopes=reshaped(rewriter, match.slopes, (match.heads,)),
            state=reshaped(rewriter, state, shape(new)), silu=silu,
        )  # fmt: skip
        new_out = reshaped(rewriter, rewriter.item(fused, 0), shape(out))
        return {out: new_out, new: rewriter.item(fused, 1)}
