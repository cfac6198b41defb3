"""What patterns are written with, beside PyTorch's elementwise functions and operators.

On terms these describe what to find. On tensors they compute it, and the combinators do nothing.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from fusion_patterns import ir
from fusion_patterns.engine.matching import (
    Bindings,
    Reader,
    Sought,
    Term,
    combinator,
    complain,
    op_term,
    unwrapped,
)
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.layout import is_rearrangement
from fusion_patterns.graph.nodes import (
    describe,
    is_call,
    is_float_cast,
    is_tensor,
    operand,
    same_size,
    shape,
    users,
    width,
)
from fusion_patterns.idioms.rope.rotation import MOVES_CHANNELS

__all__ = [
    "expect",
    "gate",
    "moved",
    "named",
    "optional",
    "private",
    "rms_norm",
    "rope",
    "siblings",
    "sized",
]


def _arguments(*positional: str) -> Reader:
    return lambda rewriter, node: [dict(zip(positional, node.args, strict=True)) | node.kwargs]


@op_term([ir.rms_norm], _arguments("x"))
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """Any spelling of `x / rms(x) * (weight + weight_offset) + bias`, over the last axis."""
    options = {"weight": weight, "bias": bias, "eps": eps, "weight_offset": weight_offset}
    return ir.rms_norm(x, **options, dtype=x.dtype)  # type: ignore[arg-type]


def _read_rope(rewriter: Rewriter, node: Node) -> Iterable[dict[str, Any]]:
    if node.target is ir.rope_to_halves:
        raise Refusal(MOVES_CHANNELS)
    (found,) = _arguments("x", "cos", "sin")(rewriter, node)
    return [found | {"rotary_dim": None} if found["rotary_dim"] == width(node) else found]


@op_term([ir.rope, ir.rope_to_halves], _read_rope)
def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    inverse: bool = False,
) -> Tensor:
    """Any spelling of RoPE, by default of whole heads. cos and sin are per channel or per pair."""
    options = {"interleaved": interleaved, "inverse": inverse}
    return ir.rope(x, cos, sin, rotary_dim=rotary_dim or x.shape[-1], **options, dtype=x.dtype)


@op_term([ir.gate], _arguments("gate", "up"))
def gate(
    gate: Tensor,
    up: Tensor,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """Any spelling of `activation(gate) * up`, with the options of `fusion.gated_activation`."""
    options = {"limit": limit, "alpha": alpha, "up_offset": up_offset}
    return ir.gate(gate, up, activation=activation, **options, dtype=gate.dtype)  # type: ignore[arg-type]


@combinator
def named(term: Term, found: Any, bound: Bindings, name: str) -> Iterator[Bindings]:
    """`named(x, "name")`: the match has x's node under that name."""
    return term.matches(found, bound | {name: found})


@combinator
def optional(term: Term, found: Any, bound: Bindings) -> Iterator[Bindings]:
    """`optional(op(x, ...))`: the op if it is there. Otherwise x, with `None` for the rest."""
    ways = list(term.matches(found, bound))
    op = unwrapped(term)
    return iter(ways) if ways else (op.first_operand or op.parts[0]).matches(found, bound)


@combinator
def moved(term: Term, found: Any, bound: Bindings) -> Iterator[Bindings]:
    """`moved(x)`: x after any reshapes, permutes, copies and casts. `check` must judge those."""
    while is_rearrangement(found) or is_float_cast(found):
        found = operand(found)
    return term.matches(found, bound)


@combinator
def private(
    term: Term, found: Any, bound: Bindings, label: str = "a value inside the pattern"
) -> Iterator[Bindings]:
    """`private(x, label)`: a near miss if anything outside the pattern reads x."""
    for each in term.matches(found, bound):
        path = [found]
        while path[-1] is not each.get(unwrapped(term), path[-1]):
            path.append(operand(path[-1]))
        inside = [node for part, node in each.items() if getattr(part, "parts", ())] + path
        others = [user for node in reversed(path) for user in _readers(node) if user not in inside]
        reason = f"{label} has a second consumer, {describe(others[0])}" if others else None
        yield complain(each, reason) if reason else each


def _readers(node: Node) -> Iterator[Node]:
    """An elementwise term may read a node through casts."""
    for user in users(node):
        yield from _readers(user) if is_float_cast(user) else (user,)


@combinator
def sized(term: Term, found: Any, bound: Bindings, sizes: str) -> Iterator[Bindings]:
    """`sized(x, "batch 1 width")`: x has those axes, but for leading ones of size 1.

    A name stands for one size throughout the pattern, and the match has it.
    """
    names, bound = sizes.split(), dict(bound)
    if is_tensor(found) and len(shape(found)) <= len(names):
        actual = (1,) * (len(names) - len(shape(found))) + shape(found)
        wanted = [
            int(name) if name.isdigit() else bound.setdefault(name, size)
            for name, size in zip(names, actual, strict=True)
        ]
        if all(map(same_size, wanted, actual)):
            yield from term.matches(found, bound)


@combinator
def expect(term: Term, found: Any, bound: Bindings, reason: str) -> Iterator[Bindings]:
    """`expect(x, reason)`: a near miss if x's last op is there, and the rest of x is not."""
    ways = list(term.matches(found, bound))
    is_near = not ways and (not term.anchors or is_call(found, *term.anchors))
    return iter([complain(bound, reason)] if is_near else ways)


def siblings(
    *results: Any, search: Callable[[Rewriter, Node], Iterable[Node]] | None = None
) -> tuple[Any, ...]:
    """Results that are not computed from one another. The last one is matched first.

    `search(rewriter, node)` gives the nodes to try for the others, by default all, nearest first.
    """
    if search is None or not isinstance(results[-1], Term):
        return results
    return *(Sought(each, search) for each in results[:-1]), results[-1]
