"""Finding the two rotations that make a q and a k, or the reason why a rotation has no partner."""

from collections.abc import Iterator

from torch.fx import Node

from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.layout import consumers
from fusion_patterns.graph.nodes import CAST, MUL, aten, is_call, operand
from fusion_patterns.idioms.rope.angles import same_angles

_SETTLED = "fusion_paired"
"""In the `meta` of the earlier of two rotations, so that a refusal is reported once."""
_DIFFERENCES = {
    "rotary_dim": "q and k are rotated in different numbers of channels",
    "interleaved": "one of q and k is rotated in halves, the other in interleaved pairs",
    "inverse": "q and k are rotated in opposite directions",
}


def partners(rewriter: Rewriter, node: Node) -> list[Node]:
    """The nearest earlier rotation that is like `node` and independent of it."""
    if _SETTLED in node.meta:
        return []
    if (partner := _partner(rewriter, node)) is not None:
        partner.meta[_SETTLED] = True
        return [partner]
    for earlier in _independent(rewriter, node):
        if _partner(rewriter, earlier) is None:
            earlier.meta[_SETTLED] = True
            raise Refusal(_difference(rewriter, earlier, node))
        break
    if any(is_call(user, *MUL) for user in consumers(operand(node, 1), (CAST, aten.neg.default))):
        raise Refusal("the other tensor that this cos multiplies is not read as a rotation")
    raise Refusal("a tensor is rotated with no second one that is independent of it, as k is of q")


def _partner(rewriter: Rewriter, node: Node) -> Node | None:
    alike = (each for each in _independent(rewriter, node) if not _difference(rewriter, each, node))
    return next(alike, None)


def _independent(rewriter: Rewriter, node: Node) -> Iterator[Node]:
    """The free rotations before `node`, back to the first that it is computed from."""
    needed, earlier = set(node.all_input_nodes), node.prev
    while earlier.op != "root":
        if earlier.target is ir.rope and rewriter.is_live(earlier):
            if earlier in needed:
                return
            if _SETTLED not in earlier.meta:
                yield earlier
        if earlier in needed:
            needed.update(earlier.all_input_nodes)
        earlier = earlier.prev


def _difference(rewriter: Rewriter, one: Node, other: Node) -> str | None:
    for name, reason in _DIFFERENCES.items():
        if one.kwargs[name] != other.kwargs[name]:
            return reason
    return None if same_angles(rewriter, one, other) else "q and k have different cos and sin"
