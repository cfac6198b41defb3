"""One token's step of the gated delta rule or of Mamba2, read from the sum that is its new state.

    new = state * exp(power) + outer(k, beta * (v - k @ (state * exp(power))))    the delta rule
    new = state * exp(rates * step) + outer(k, step * v)                          Mamba2
    out = q @ new + skip * v

The state's axes are called b, h, k and v: the batch, the heads, and the channels of k and of v.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from fusion_patterns.engine.matching import NAMES, op_term
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import permuted, reshaped
from fusion_patterns.graph.bmm import as_batched_product
from fusion_patterns.graph.labelled import Axis, Labelled, axes_named, both_orders
from fusion_patterns.graph.layout import consumers
from fusion_patterns.graph.nodes import (
    CAST,
    MUL,
    aten,
    dtype,
    is_call,
    same_shape,
    same_size,
    shape,
    sole_user,
    users,
    value,
)
from fusion_patterns.idioms.hybrid.gates import EXP, Way, betas, queries_and_keys, stepped_decays
from fusion_patterns.idioms.hybrid.states import followers, result_of, stored_in

_ADD = aten.add.Tensor
_BEFORE_PRODUCT = (CAST, aten.expand.default, aten.constant_pad_nd.default, aten.copy.default)
_AXES = {"q": "bhk", "k": "bhk", "v": "bhv", "beta": "bh", "rates": "h", "skip": "h"}
_OTHER_RULE = "the state's update is no known spelling of the gated delta rule or of Mamba2's"


@dataclass
class Operand:
    """A tensor of the graph, and the axes in which the op takes it."""

    source: Labelled
    names: str

    def emit(self, rewriter: Rewriter) -> Node:
        node, axes = self.source.node, self.source.axes
        order = sorted(range(len(axes)), key=lambda index: self.names.index(axes[index].name))
        if order != sorted(order):
            node = permuted(rewriter, reshaped(rewriter, node, [x.size for x in axes]), order)
        return reshaped(rewriter, node, [self.source.size(name) for name in self.names])


class _Step:
    """One guess at a step: its new state, the order of that state's axes, and `q @ new`."""

    def __init__(self, new: Node, names: str, product: Node) -> None:
        self.sizes = dict(zip(names, shape(new), strict=True))
        self.channels = Axis("k", self.sizes["k"])
        roundings = frozenset((dtype(result_of(product)), *_storage_dtypes(new)))
        self.new = Labelled(new, self.axes(names), roundings)
        self.product = Labelled(product, self.axes("bhv"), roundings)
        self.output = product

    def axes(self, names: str) -> tuple[Axis, ...]:
        return axes_named(names, [self.sizes[name] for name in names])

    def read(self) -> tuple[Node, Way] | None:
        """The old state, and the op's other arguments."""
        if (q := self.row_times(self.product, self.new)) is None:
            return None
        for decayed, update in both_orders(self.new.operands_of(_ADD)):
            for old, kept in both_orders(decayed.operands_of(*MUL)):
                state, found = list(old.sources())[-1], None
                for power in kept.operands_of(EXP):
                    found = self.delta_rule(q, decayed, power, update)
                    found = found or self.selective(q, power, update)
                if found:
                    is_whole = same_shape(shape(state.node), shape(self.new.node))
                    if not (is_whole and state.is_same(self.new.at(state.node, [self.new.axes]))):
                        raise Refusal("the state is broadcast or rearranged before the step")
                    return state.node, found
                if stored_in(state.node) is self.new.node:
                    raise Refusal(_OTHER_RULE)
        return None

    def row_times(self, x: Labelled, matrix: Labelled) -> Labelled | None:
        """The row, if x is a row times `matrix`: a `bmm`, or a sum over k's channels."""
        x, inner = x.origin(), [self.channels]
        pair = terms.operands_of(*MUL) if (terms := x.summed(self.channels)) else []
        if not pair and (factors := as_batched_product(x.node)) and (dims := x.dimensions()):
            (a, b), (batch, rows, columns) = factors, dims
            if same_size(shape(a)[2], self.channels.size):
                pair = [x.at(a, [batch, rows, inner]), x.at(b, [batch, inner, columns])]
        return next((row for row, other in both_orders(pair) if other.is_same(matrix)), None)

    def first_fit(self, ways: Iterable[Way], decays: Iterable[str] = ("bh",)) -> Way | None:
        """The first way whose tensors have the axes that the op takes, with those as `Operand`s."""
        for way, decay, shared in itertools.product(ways, decays, ("h", "")):
            names = _AXES | {"decay": decay, "decay_bias": decay[1:]}
            tensors = {name: x for name, x in way.items() if isinstance(x, Labelled)}
            found = {
                name: Operand(source, names[name])
                for name, x in tensors.items()
                if (source := x.earliest(self.axes(names[name]), shared * (name in ("q", "k"))))
            }
            groups = [found[name].source.size("h") for name in ("q", "k") if name in found]
            if len(found) == len(tensors) and same_shape(groups, groups[::-1]):
                return way | found
        return None

    def delta_rule(
        self, q: Labelled, decayed: Labelled, power: Labelled, update: Labelled
    ) -> Way | None:
        for k, error, beta in _factors(update):
            pair = error.operands_of(aten.sub.Tensor)
            if pair and (row := self.row_times(pair[1], decayed)) and row.is_same(k):
                decays = [*(way for _, way in stepped_decays(power)), {"decay": power}]
                parts = [
                    self.first_fit(queries_and_keys(q, k, self.channels)),
                    self.first_fit([{"v": pair[0]}]),
                    self.first_fit(betas(beta)),
                    self.first_fit(decays, ("bh", "bhk")),
                ]
                if None in parts:
                    raise Refusal("q, k, v, beta or the decay has other axes than the op takes")
                return {name: x for part in parts if part for name, x in part.items()}
        return None

    def selective(self, q: Labelled, power: Labelled, update: Labelled) -> Way | None:
        for step, way in stepped_decays(power):
            for k, v, factor in _factors(update):
                found = factor.is_same(step) and self.first_fit([way | {"v": v}])
                if found and (rows := self.first_fit(queries_and_keys(q, k, self.channels))):
                    return found | rows | self.skip(v) | {"rule": "selective"}
        return None

    def skip(self, v: Labelled) -> Way:
        """If `skip * v` is added to the product, that sum becomes the output."""
        last = list(followers(self.product.node))[-1]
        if is_call(total := sole_user(last), _ADD) and same_shape(shape(total), shape(last)):
            terms = self.product.at(total, [self.product.axes]).operands_of(_ADD)
            for own, passed in both_orders(terms):
                for x, skip in both_orders(passed.operands_of(*MUL)):
                    fits = own.is_same(self.product) and x.is_same(v)
                    if fits and (found := self.first_fit([{"skip": skip}])):
                        self.output = total
                        return found
        return {}


def _factors(product: Labelled) -> list[tuple[Labelled, ...]]:
    """Each way to see a product as one of three factors, in each order."""
    pairs = both_orders(product.operands_of(*MUL))
    triples = [(first, *inner) for first, rest in pairs if (inner := rest.operands_of(*MUL))]
    return [order for triple in triples for order in itertools.permutations(triple)]


def _storage_dtypes(new: Node) -> Iterator[Any]:
    """The dtype of the input that the new state is copied to."""
    writes = consumers(new, (CAST, aten.copy.default))
    return (dtype(each) for each in writes if is_call(each, aten.copy_.default))


def _products_with(node: Node) -> Iterator[Node]:
    """The nodes that may be a row times `node`."""
    for user in consumers(node, _BEFORE_PRODUCT):
        if is_call(user, *MUL):
            yield from (each for each in users(user) if is_call(each, aten.sum.dim_IntList))
        elif is_call(user, aten.bmm.default):
            yield user
            while is_call(piece := sole_user(user), aten.slice.Tensor):  # Inductor may pad it.
                yield (user := piece)


def _read_step(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    """The match gets `new`, `output` and the op's `arguments`, with `Operand`s for its tensors."""
    sizes = getattr(value(node), "shape", ())
    if len(sizes) != 4 or any(same_size(size, 1) for size in sizes[2:]):
        return
    for product, names in itertools.product(_products_with(node), ("bhkv", "bhvk")):
        if found := (step := _Step(node, names, product)).read():
            state, arguments = found[0], found[1] | {"transposed": names == "bhvk"}
            given = {name: arguments.get(name) for name in ("q", "k", "v", "decay", "beta")}
            learned = {"new": node, "output": step.output, "arguments": arguments}
            yield {**given, "state": state, NAMES: learned}


@op_term([_ADD], _read_step)
def recurrence_step(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> Tensor:
    """On tensors it is the delta rule, for rows of [batch, heads, channels]."""
    decayed = state * decay.exp()[..., None, None]
    change = beta[..., None] * (v - (decayed * k[..., None]).sum(-2))
    new = decayed + k[..., None] * change[..., None, :]
    state.copy_(new)
    return (new * q[..., None]).sum(-2)
