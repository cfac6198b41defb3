"""Combinators that only the built-in rules use. On tensors each gives its first argument."""

from collections.abc import Callable, Iterator
from typing import Any

from fusion_patterns.engine.matching import Bindings, Term, combinator
from fusion_patterns.graph.layout import same_rows, unreshaped
from fusion_patterns.graph.nodes import unwidened


@combinator
def rows(term: Term, found: Any, bound: Bindings) -> Iterator[Bindings]:
    """`rows(x)`: x, with its leading axes in any shape."""
    return term.matches(same_rows(found), bound)


@combinator
def in_order(term: Term, found: Any, bound: Bindings) -> Iterator[Bindings]:
    """`in_order(x)`: x's elements in their order, in any shape."""
    return term.matches(unreshaped(found), bound)


@combinator
def widened(term: Term, found: Any, bound: Bindings) -> Iterator[Bindings]:
    """`widened(x)`: x after any casts that lose nothing."""
    return term.matches(unwidened(found), bound)


@combinator
def where(
    term: Term, found: Any, bound: Bindings, test: Callable[[Any], Any]
) -> Iterator[Bindings]:
    """`where(x, test)`: x, if its node passes the test. Other code is no near miss."""
    if test(found):
        yield from term.matches(found, bound)


@combinator
def either(term: Term, found: Any, bound: Bindings, *others: Term) -> Iterator[Bindings]:
    """`either(a, b, ...)`: any of them, tried in their order."""
    for each in (term, *others):
        yield from each.matches(found, bound)
