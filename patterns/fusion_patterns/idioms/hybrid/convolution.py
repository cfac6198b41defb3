"""One token's step of a causal convolution, whose earlier inputs are in a state."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_patterns.engine.matching import NAMES, op_term
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.nodes import (
    argument,
    as_slice,
    aten,
    is_call,
    is_float_cast,
    is_widening,
    leads_only_to,
    operand,
    same_size,
    shape,
    sole_user,
    static,
    unwidened,
    users,
    value,
)
from fusion_patterns.idioms.gate import silu_input
from fusion_patterns.idioms.hybrid.states import stored_in

_SEVERAL = "a causal convolution over several tokens, as in a prefill, is left to PyTorch"


def _read_conv_step(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    """The match gets `new`, which the state must become, and `output`, before any rounding."""
    given: Any = node.args
    inputs, weight, bias, stride, padding, dilation, transposed, _, groups = given
    if len(shape(weight)) != 3 or transposed or list(stride) != [1]:
        return
    (channels, shared, width), joined = shape(weight), unwidened(inputs)
    groups = value(groups) if isinstance(groups, Node) else groups
    if not same_size(shared, 1) or not same_size(groups, channels) or same_size(width, 1):
        return
    is_rounded = is_float_cast(joined)
    joined = operand(joined) if is_rounded else joined
    if list(padding) != [0]:
        if same_size(padding[0], (width - 1) * dilation[0]):
            raise Refusal(_SEVERAL)
        return
    is_cat = is_call(joined, aten.cat.default) and argument(joined, 1, "dim", 0) in (2, -1)
    if not is_cat or len(operand(joined)) != 2:
        return
    state, x = map(unwidened, operand(joined))
    if not same_size(shape(x)[-1], 1):
        raise Refusal(_SEVERAL)
    if list(dilation) != [1]:
        raise Refusal("the convolution is dilated")
    if is_rounded:
        raise Refusal("it rounds to a lower precision on the way")
    if (columns := static(shape(state)[-1])) is None or (width := static(width)) is None:
        raise Refusal("the width of the convolution or of its state is symbolic")
    new = stored_in(state)
    if new is not None and not _is_part(new, joined, range(1, columns + 1)):
        raise Refusal("the state does not become the convolution's latest inputs")
    length = columns + 2 - width
    last = node if length == 1 else sole_user(node)
    if last is None or (length > 1 and not _is_part(last, node, range(length - 1, length))):
        raise Refusal("other outputs of the convolution than its last are used")
    activated = _silu_of(last)
    yield {
        "x": x,
        "weight": unwidened(weight),
        "state": state,
        "bias": unwidened(bias),
        "silu": activated is not None,
        NAMES: {"new": new, "output": activated or last},
    }


@op_term([aten.convolution.default], _read_conv_step)
def conv_step(
    x: Tensor, weight: Tensor, state: Tensor, bias: Tensor | None = None, silu: bool = False
) -> Tensor:
    """x is [batch, channels, 1], and the weight [channels, 1, width]. The state moves on by x."""
    inputs = torch.cat((state, x), -1)
    state.copy_(inputs[..., 1:])
    out = F.conv1d(inputs, weight, bias, groups=len(weight))[..., -1:]
    return F.silu(out) if silu else out


def _is_part(node: Node, whole: Node, columns: range) -> bool:
    piece = as_slice(node)
    return piece is not None and (unwidened(piece[0]), *piece[1:]) == (whole, 2, columns)


def _silu_of(x: Node) -> Node | None:
    readers = [each for user in users(x) for each in (users(user) if is_widening(user) else [user])]
    found = (each for each in readers if silu_input(each) is x and leads_only_to(x, each))
    return next(found, None)
