"""What the driver runs: an idiom's parser, or a fusing rule."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from torch.fx import Node

from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.target import Target


class Step(ABC):
    name: ClassVar[str]
    """The pass under which its sites and near misses are reported."""
    anchors: Sequence[Any]
    """The ops at which it is tried."""
    reads_quantised: ClassVar[bool] = False
    """Whether quantisers and products with 8-bit weights must be raised for it."""
    reads_complex: ClassVar[bool] = False
    """Whether it starts from nodes with a complex operand, which Inductor's matcher skips."""
    gives_way: ClassVar[bool] = False
    """Whether a site that does not pay is left to later rules, not kept for them to absorb.

    An idiom that sets this is asked whether it pays, and runs only if its pass is selected.
    """
    extends: ClassVar[bool] = False
    """Whether its site only adds to an earlier site of its pass, and so is not counted again."""

    @abstractmethod
    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        """Emit new nodes, and return which old nodes they stand for.

        Return `None` for unrelated code. Raise `Refusal` for a near miss.
        """

    def unsupported(self, op: Node, target: Target) -> str | None:
        """Why `op`, the last op that was emitted, cannot run on `target`, even by force."""
        return None

    def unprofitable(self, op: Node, target: Target) -> str | None:
        """Why `op`, the last op that was emitted, does not pay on `target`."""
        return None

    def last_check(self, op: Node, target: Target) -> str | None:
        """Like `unsupported`, but asked only if nothing else objects: it may guard, or run code."""
        return None
