"""How near a traced pattern came to matching a graph. Inductor's matcher does not say."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch._inductor import pattern_matcher as pm
from torch.fx import Graph, Node

from fusion_patterns.graph.nodes import describe


def nearest_miss(patterns: Sequence[pm.PatternExpr], graph: Graph) -> tuple[Node, str]:
    """The node at which most of a pattern's ops are found, and the first difference there."""
    roots: list[Any] = [getattr(each, "outputs", [each])[0] for each in patterns]
    tries = [
        (list(_compare(root, node, {root})), root, node)
        for root in roots
        for node in graph.nodes
        if node.target in getattr(root, "fns", ())
    ]
    if not tries:
        return graph.output_node(), f"the graph has no {_op(roots[0])}, the pattern's last op"
    steps, root, node = max(tries, key=lambda each: each[0].count(None))
    difference = next(
        filter(None, steps), "an integer, a dtype, another result or its check differs"
    )
    return node, f"{steps.count(None)} of its {len(_calls(root))} ops are there, but {difference}"


def _compare(expr: Any, node: Any, seen: set[Any]) -> Iterator[str | None]:
    """`None` for each op of `expr` that is at its place behind `node`, and each difference."""
    if not isinstance(node, Node) or node.target not in expr.fns:
        found = describe(node) if isinstance(node, Node) else repr(node)
        same_op = isinstance(node, Node) and found == _op(expr).rpartition(".")[0]
        yield f"{node.target if same_op else found} stands where it has {_op(expr)}"
        return
    yield None
    if len(seen) > 1 and expr.users is not pm.MULTIPLE and len(node.users) != expr.users:
        yield f"the result of {describe(node)} has {len(node.users)} readers, not {expr.users}"
    wanted, given = expr.flat_args_kwargs[0], expr.flatten(node.args, node.kwargs)[0]
    for part, argument in zip(wanted, given, strict=False):
        if hasattr(part, "fns") and part not in seen:
            seen.add(part)
            yield from _compare(part, argument, seen)
        elif not isinstance(part, pm.PatternExpr) and part != argument:
            yield f"{describe(node)} is given {argument!r}, not {part!r}"


def _calls(expr: Any) -> set[Any]:
    parts = [part for part in expr.flat_args_kwargs[0] if hasattr(part, "fns")]
    return {expr}.union(*map(_calls, parts))


def _op(expr: Any) -> str:
    return str(getattr(expr, "fns", ["op"])[0])
