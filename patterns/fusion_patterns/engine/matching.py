"""The matcher. A rule's `pattern` is called on `Term`s, and what it returns is matched to a graph.

The same functions run on tensors, which makes a pattern its own example. Matching backtracks: a
term yields the bindings of each way in which it fits.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.traced import trace
from fusion_patterns.engine.twins import first_twin
from fusion_patterns.graph.arithmetic import close, is_plain_add
from fusion_patterns.graph.nodes import (
    ADD,
    DIV,
    MUL,
    SUB,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    number,
    operand,
    same_size,
    unwidened,
    value,
)

Bindings = dict[Any, Any]
"""What each term stands for, and each name that `named` or `sized` gave. Never changed in place."""
Reader = Callable[[Rewriter, Node], Iterable[dict[str, Any]]]
"""Yields each way to take a node apart into operands and options, by their names."""

REWRITER, COMPLAINT = object(), object()
"""Keys of bindings. A match with a complaint is a near miss, and the complaint is its reason."""
NAMES = "names for the match"
"""A key among a reader's operands: what else it has learned, by the names that the match gets."""


class Term:
    """By itself it matches anything, but the same thing wherever it stands."""

    anchors: Sequence[Any] = ()
    """The ops that its node may call. Empty if any will do."""
    parts: Sequence[Any] = ()
    first_operand: "Term | None" = None
    """Of a function that is decomposed, where that is not its last op's `parts[0]`."""

    def matches(self, found: Any, bound: Bindings) -> Iterator[Bindings]:
        if self not in bound:
            yield from self.fits(found, bound | {self: found})
        elif _is_same(bound[REWRITER], bound[self], found):
            yield bound

    def fits(self, found: Any, bound: Bindings) -> Iterator[Bindings]:
        yield bound

    def subterms(self) -> set["Term"]:
        return {self}.union(*(part.subterms() for part in self.parts if isinstance(part, Term)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(method := getattr(torch.Tensor, name, None)):
            raise AttributeError(f"a term has no {name!r}; read sizes and dtypes in check()")
        return functools.partial(_elementwise, method, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _elementwise(function, *args, **kwargs or {})

    def __add__(self, other: Any) -> "Term":
        return _Elementwise(ADD, self, other)

    def __mul__(self, other: Any) -> "Term":
        return _Elementwise(MUL, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> "Term":
        return _Elementwise(SUB, self, other)

    def __rsub__(self, other: Any) -> "Term":
        return _Elementwise(SUB, other, self)

    def __truediv__(self, other: Any) -> "Term":
        return _Elementwise(DIV, self, other)

    def __neg__(self) -> "Term":
        return _elementwise(torch.neg, self)

    def __pow__(self, exponent: Any) -> "Term":
        return _elementwise(torch.pow, self, exponent)


def complain(bound: Bindings, reason: str) -> Bindings:
    """The first complaint stands."""
    return {COMPLAINT: reason} | bound


def match_all(pairs: Sequence[tuple[Any, Any]], bound: Bindings) -> Iterator[Bindings]:
    """Each pair is a term or a constant, and what was found in its place."""
    if not pairs:
        yield bound
        return
    (wanted, found), *rest = pairs
    if isinstance(wanted, Term):
        for each in wanted.matches(found, bound):
            yield from match_all(rest, each)
    elif _is_equal(wanted, found):
        yield from match_all(rest, bound)


def _is_same(rewriter: Rewriter, a: Any, b: Any) -> bool:
    if isinstance(a, Node) and isinstance(b, Node):
        return a is b or first_twin(rewriter, a) is first_twin(rewriter, b)
    return bool(a == b)


def _is_equal(wanted: Any, found: Any) -> bool:
    if isinstance(wanted, int | float) and (constant := number(found)) is not None:
        return close(wanted, constant)
    return bool(wanted == found)


class _Op(Term):
    def __init__(
        self, label: str, anchors: Any, read: Reader, given: dict[str, Any], fixed: dict[str, Any]
    ) -> None:
        self.label, self.read, self.given, self.fixed = label, read, given, fixed
        self.anchors, self.parts = anchors, list(given.values())

    def fits(self, found: Any, bound: Bindings) -> Iterator[Bindings]:
        if not isinstance(found, Node) or (self.anchors and not is_call(found, *self.anchors)):
            return
        for operands in self.read(bound[REWRITER], found):
            pairs = [(wanted, operands[name]) for name, wanted in self.given.items()]
            left = [k for k, v in self.fixed.items() if k in operands and operands[k] != v]
            for each in match_all(pairs, bound | operands.get(NAMES, {})):
                reason = f"the pattern leaves out {self.label}'s {', '.join(left)}"
                yield complain(each, reason) if left else each


def op_term(anchors: Sequence[Any], read: Reader) -> Callable[[Any], Callable[..., Any]]:
    """Make an op for patterns of a function. Its body is its meaning; `read` knows its spellings.

    An argument that a pattern leaves out must have its default, unless the last one is `...`.
    With no anchors it is tried at any node, so it cannot be a pattern's root.
    """

    def wrap(body: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(body)

        @functools.wraps(body)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_open, args = args[-1] is ..., tuple(each for each in args if each is not ...)
            if not any(isinstance(each, Term) for each in (*args, *kwargs.values())):
                return body(*args, **kwargs)
            given = signature.bind(*args, **kwargs).arguments
            fixed = {k: p.default for k, p in signature.parameters.items() if k not in given}
            return _Op(body.__name__, anchors, read, given, {} if is_open else fixed)

        return call

    return wrap


class Wrapped(Term):
    """`inner`, matched in the way that `how` says."""

    def __init__(self, inner: Term, how: Callable[..., Iterator[Bindings]], *options: Any) -> None:
        self.inner, self.how, self.options = inner, how, options
        self.anchors, self.parts = inner.anchors, (inner, *options)

    def fits(self, found: Any, bound: Bindings) -> Iterator[Bindings]:
        return self.how(self.inner, found, bound, *self.options)


def combinator(how: Callable[..., Iterator[Bindings]]) -> Callable[..., Any]:
    """From `how(term, found, bound, *options)`, make `f(x, *options)`. On a tensor that gives x."""

    @functools.wraps(how)
    def call(x: Any, *options: Any) -> Any:
        return Wrapped(x, how, *options) if isinstance(x, Term) else x

    del call.__wrapped__  # Its signature is another.
    return call


def custom_term(how: Callable[..., Iterator[Bindings]]) -> Callable[[Any], Callable[..., Any]]:
    """Like `combinator`, but on tensors the decorated function is called.

    It serves where a reader is not enough: `how` sees the bindings and the pattern's constants.
    """

    def wrap(body: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(body)
        def call(x: Any, *options: Any) -> Any:
            return Wrapped(x, how, *options) if isinstance(x, Term) else body(x, *options)

        return call

    return wrap


def unwrapped(term: Term) -> Term:
    while isinstance(term, Wrapped):
        term = term.inner
    return term


class Sought(Wrapped):
    """A result that is no operand of the pattern's root. `search` gives the nodes to try."""

    def __init__(self, inner: Term, search: Callable[[Rewriter, Node], Iterable[Node]]) -> None:
        super().__init__(inner, Term.matches)
        self.search = search


def found_by(search: Callable[[Rewriter, Node], Iterable[Node]], result: Any) -> Any:
    """A result with a search of its own, from the root's node. The search may raise `Refusal`."""
    return Sought(result, search) if isinstance(result, Term) else result


class _Elementwise(Term):
    """Sums and products commute. Casts on the way, to float32 and back, are passed over."""

    def __init__(self, anchors: Sequence[Any], *parts: Any, **options: Any) -> None:
        self.anchors, self.parts, self.options = anchors, parts, options

    def fits(self, found: Any, bound: Bindings) -> Iterator[Bindings]:
        if not is_call(found, *self.anchors) or len(found.args) != len(self.parts):
            return
        if {"alpha": 1} | found.kwargs != {"alpha": 1} | self.options:
            return
        commutes = is_plain_add(found) or found.target in MUL
        for operands in (found.args, found.args[::-1])[: 1 + commutes]:
            pairs = zip(self.parts, operands, strict=True)
            yield from match_all([(part, _uncast(part, x)) for part, x in pairs], bound)


def _uncast(part: Any, node: Any) -> Any:
    """A plain term keeps a rounding. An op's result may be rounded to the dtype of its input."""
    node = unwidened(node)
    if isinstance(part, Term) and unwrapped(part).parts and is_float_cast(node):
        return operand(node) if dtype(node) in _source_dtypes(operand(node)) else node
    return node


def _source_dtypes(node: Node, depth: int = 4) -> set[torch.dtype]:
    """A weight's dtype is none of them: only operands of the node's own size count."""
    inputs = [each for each in node.all_input_nodes if depth and is_tensor(each)]
    whole = [each for each in inputs if same_size(value(each).numel(), value(node).numel())]
    return {dtype(node)}.union(*(_source_dtypes(each, depth - 1) for each in whole))


def _elementwise(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Term:
    """The term for a PyTorch function, in the ops to which Inductor decomposes it."""
    terms = [each for each in args if isinstance(each, Term)]

    def call(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        return function(*(next(given) if isinstance(x, Term) else x for x in args), **kwargs)

    problem = TypeError(
        f"{function.__name__} is not elementwise, so a pattern of terms cannot hold it; "
        "a traced FusionPattern can"
    )
    with torch._guards.tracing(None), unset_fake_temporarily():
        try:
            graph = trace(call, [torch.zeros(2, 2) for _ in terms]).graph
        except (RuntimeError, IndexError, TypeError) as error:
            raise problem from error
    made: dict[Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), terms, strict=True))
    for node in [each for each in graph.nodes if each.op == "call_function"]:
        if is_float_cast(node):
            if dtype(node) != torch.float32:
                raise TypeError(
                    f"terms pass over casts, so a pattern cannot round to {dtype(node)}"
                )
            made[node] = made[operand(node)]
        elif torch.Tag.pointwise in getattr(node.target, "tags", ()):
            family = next((ops for ops in (ADD, MUL, SUB, DIV) if node.target in ops), None)
            parts = [made[each] if isinstance(each, Node) else each for each in node.args]
            made[node] = _Elementwise(family or (node.target,), *parts, **node.kwargs)
        elif (constant := number(node)) is not None:
            made[node] = constant
        else:
            raise problem
    (result,) = graph.output_node().all_input_nodes
    if made[result] is not terms[0]:
        made[result].first_operand = terms[0]
    return made[result]
