"""What comes before a recurrence: the L2 norms of q and k, the decay's formula and beta's.

Each parser gives the ways to read its operand, starting with the one that leaves the least outside
the op. A way is a dict of `gated_recurrence`'s arguments.
"""

from collections.abc import Iterator
from typing import Any

from fusion_patterns.graph.arithmetic import is_plain_add
from fusion_patterns.graph.labelled import Axis, Labelled, both_orders
from fusion_patterns.graph.nodes import ADD, DIV, MUL, aten, is_call, is_square, number, operand

Way = dict[str, Any]
EXP = aten.exp.default
_LINEAR_ABOVE = 20
"""From here on, softplus is its argument to within float32's precision."""


def _with_number(x: Labelled, *targets: Any) -> tuple[Labelled, float] | None:
    """The tensor and the constant of a sum, product, quotient or comparison of the two."""
    node = (x := x.origin()).node
    if not is_call(node, *targets) or node.kwargs or len(node.args) != 2:
        return None
    for side in (0, 1) if is_plain_add(node) or node.target in MUL else (0,):
        constant = number(operand(node, 1 - side))
        if constant is not None and (tensor := x.operand(side)):
            return tensor, constant
    return None


def unscaled(x: Labelled) -> tuple[Labelled, float]:
    """x as `tensor * constant`, where the constant may be 1."""
    if negated := x.operands_of(aten.neg.default):
        inner, scale = negated[0], -1.0
    elif product := _with_number(x, *MUL):
        inner, scale = product
    elif (quotient := _with_number(x, *DIV)) and quotient[1]:
        inner, scale = quotient[0], 1 / quotient[1]
    else:
        return x, 1.0
    inner, more = unscaled(inner)
    return inner, scale * more


def _before_l2_norm(x: Labelled, channels: Axis) -> tuple[Labelled, float] | None:
    """The rows and epsilon of `rows / sqrt(sum(rows**2) + eps)`."""
    spellings = [(pair, aten.rsqrt.default) for pair in both_orders(x.operands_of(*MUL))]
    spellings += [(pair, aten.sqrt.default) for pair in [x.operands_of(*DIV)] if pair]
    for (rows, factor), root in spellings:
        for inside in factor.operands_of(root):
            total, eps = _with_number(inside, *ADD) or (inside, 0.0)
            squares = total.origin().summed(channels)
            base = squares and is_square(squares.origin().node) and squares.origin().operand()
            if base and base.is_same(rows) and eps >= 0:
                return rows, eps
    return None


def queries_and_keys(q: Labelled, k: Labelled, channels: Axis) -> Iterator[Way]:
    bare, scale = unscaled(q)
    normed_q, normed_k = _before_l2_norm(bare, channels), _before_l2_norm(k, channels)
    if normed_q and normed_k and normed_q[1] == normed_k[1]:
        yield {"q": normed_q[0], "k": normed_k[0], "scale": scale, "l2_eps": normed_k[1]}
    yield {"q": bare, "k": k, "scale": scale}


def betas(beta: Labelled) -> Iterator[Way]:
    bare, scale = unscaled(beta)
    for logits in bare.operands_of(aten.sigmoid.default):
        yield {"beta": logits, "sigmoid": True, "beta_scale": scale}
    yield {"beta": beta}


def _before_softplus(x: Labelled) -> Labelled | None:
    """Its argument, with or without the threshold above which that is passed on."""
    if choice := x.operands_of(aten.where.self):
        test, found = _with_number(choice[0], aten.gt.Scalar), _before_softplus(choice[2])
        if not (found and test and test[1] >= _LINEAR_ABOVE):
            return None
        return found if found.is_same(test[0]) and found.is_same(choice[1]) else None
    powers = x.operands_of(aten.log1p.default)
    for inside in x.operands_of(aten.log.default):
        shifted = _with_number(inside, *ADD)
        powers = [shifted[0]] if shifted and shifted[1] == 1 else []
    return next((found for power in powers for found in power.operands_of(EXP)), None)


def stepped_decays(power: Labelled) -> Iterator[tuple[Labelled, Way]]:
    """The ways in which `power` is `rates * step`, for `step = softplus(decay + decay_bias)`."""
    product, sign = unscaled(power)
    for step, rates in both_orders(product.operands_of(*MUL)):
        if (raw := _before_softplus(step)) is None:
            continue
        bare, scale = unscaled(rates)
        logs = bare.operands_of(EXP) if sign * scale == -1 else []
        ways: list[Way] = [{"rates": each, "log_rates": True} for each in logs]
        for way in ways + [{"rates": rates}] * (sign == 1):
            for decay, bias in both_orders(raw.operands_of(aten.add.Tensor)):
                yield step, way | {"decay": decay, "decay_bias": bias}
            yield step, way | {"decay": raw}
