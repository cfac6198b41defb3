"""What a graph is being compiled for, which decides whether a rewrite pays."""

from dataclasses import dataclass
from typing import Any

from torch.fx.experimental.symbolic_shapes import guard_or_false

from fusion_kernels.hardware import Card
from fusion_patterns.nodes import static


@dataclass(frozen=True)
class Target:
    card: Card
    token_range: range | None = None
    """The token counts that the graph will serve, in a host that drops Dynamo's guards."""

    def may_be_at_most(self, tokens: Any, limit: int) -> bool:
        """Whether the graph will see up to `limit` tokens.

        Where guards are kept this adds one, so that calls on the other side get their own graph.
        """
        if static(tokens) is None and self.token_range is not None:
            return self.token_range.start <= limit
        return guard_or_false(tokens <= limit)
