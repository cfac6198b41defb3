"""What a graph is being compiled for, which decides whether a rewrite pays."""

import math
from dataclasses import dataclass
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    has_free_unbacked_symbols,
    statically_known_true,
)

from fusion_kernels.cards.card import Card
from fusion_kernels.cards.problem import DECODE_TOKENS, UNCOUNTED, Baseline, Count, Problem
from fusion_patterns.graph.nodes import dtype, is_tensor, shape, static


@dataclass(frozen=True)
class Target:
    card: Card
    token_range: range | None = None
    """The token counts that the graph will serve, in a host that drops Dynamo's guards."""

    @property
    def replays_decodes(self) -> bool:
        """Whether the graph runs in CUDA graphs of few tokens, where our launches form a chain."""
        return self.token_range is not None and self.token_range[-1] <= DECODE_TOKENS

    def loses(
        self, op: str, against: Baseline, tokens: Any = None, requests: Any = None, **facts: Any
    ) -> str | None:
        """`Card.loses` for counts that may be symbolic. `facts` are fields of `Problem`."""
        count = UNCOUNTED if tokens is None else _Traced(self, tokens)
        facts["requests"] = None if requests is None else _Traced(self, requests)
        # vLLM, which gives a token range, replays its small batches as CUDA graphs.
        problem = Problem(count, captured=self.token_range is not None, **facts)
        return self.card.loses(op, problem, against=against)

    def loses_at(self, node: Node, op: str, against: Baseline, **facts: Any) -> str | None:
        """`loses` for a call whose first tensor has the batch, and largest other the widths."""
        x, *others = filter(is_tensor, node.all_input_nodes)
        sizes = (tuple(static(size) or 0 for size in shape(each)[-2:]) for each in others)
        facts = {"dtype": dtype(x), "widths": max(sizes, key=math.prod, default=())} | facts
        return self.loses(op, against, shape(x)[0], **facts)

    def may_be_at_most(self, tokens: Any, limit: int) -> bool:
        """Whether the graph will see up to `limit` tokens.

        Where guards are kept this adds one, so that calls on the other side get their own graph.
        """
        if static(tokens) is None and self.token_range is not None:
            return self.token_range.start <= limit
        return (
            bool(tokens <= limit)
            if may_guard(tokens)
            else not statically_known_true(tokens > limit)
        )

    def is_at_most(self, tokens: Any, limit: int) -> bool:
        """Whether the graph will never see more than `limit` tokens. It may add a guard too."""
        if static(tokens) is None and self.token_range is not None:
            return self.token_range[-1] <= limit
        return (
            bool(tokens <= limit) if may_guard(tokens) else statically_known_true(tokens <= limit)
        )

    def largest(self, size: Any) -> int:
        """A size at the top of the token range, or else in the traced call. This adds no guard."""
        if (known := static(size)) is not None:
            return known
        symbols, hints = free_symbols(size), size.node.shape_env.backed_var_to_val
        tokens = self.token_range[-1] if self.token_range else None
        return int(size.node.expr.subs({each: tokens or hints.get(each, 1) for each in symbols}))


class _Traced(Count):
    """A size in a graph. Only a comparison that a finding makes can add a guard."""

    def __init__(self, target: Target, size: Any) -> None:
        super().__init__(static(size))
        self._target, self._size = target, size

    def is_at_most(self, limit: int) -> bool:
        return self._target.is_at_most(self._size, limit)

    def may_be_at_most(self, limit: int) -> bool:
        return self._target.may_be_at_most(self._size, limit)


def may_guard(size: Any) -> bool:
    """False for a size that depends on data, or that the user has marked as dynamic."""
    if static(size) is not None:
        return True
    marked = {
        symbol
        for tracked in size.node.shape_env.tracked_fakes or ()
        for axis, rule in enumerate(
            getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        )
        if rule is not None and not rule.warn_only
        for symbol in free_symbols(tracked.fake.shape[axis])
    }
    return not has_free_unbacked_symbols(size) and marked.isdisjoint(free_symbols(size))
