"""A rotation that has been read, and its canonical op, with the casts and the tail around it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusion_patterns import ir
from fusion_patterns.engine.replay import replayed
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import reshaped, sliced
from fusion_patterns.graph.layout import RESHAPES, is_rearrangement
from fusion_patterns.graph.nodes import (
    argument,
    aten,
    columns,
    dtype,
    is_call,
    is_float_cast,
    is_last_dim,
    narrowed,
    operand,
    same_shape,
    shape,
    sole_user,
    value,
    width,
)

CAT = aten.cat.default
MOVES_CHANNELS = "the rotation also moves channels between halves and pairs"


@dataclass
class Rotation:
    root: Node
    """The result, as heads or (if the channels are interleaved) as [..., pairs, 2]."""
    base: Node
    turned: range
    """The columns of `base` that are rotated."""
    cos: Node
    sin: Node
    interleaved: bool
    inverse: bool
    to_halves: bool = False
    in_pairs: bool = False
    """Whether `root` is [..., pairs, 2]."""

    def emit(self, rewriter: Rewriter, tail: Sequence[Node] = ()) -> dict[Node, Node]:
        """`tail` is what `root` itself joins to the rotated channels."""
        if self.to_halves and tail:
            raise Refusal(MOVES_CHANNELS)
        root, kept = self.root, self.turned
        if not (self.to_halves or self.in_pairs):
            root, kept = self._with_tail(tail)
        like = value(root).flatten(-2) if self.in_pairs else value(root)
        if not same_shape(like.shape[:-1], shape(self.base)[:-1]):
            raise Refusal("cos and sin broadcast the rotated tensor to a larger shape")
        views, end = _up_to_narrowing(root)
        target: Any = ir.rope_to_halves if self.to_halves else ir.rope
        new = rewriter.emit(
            target, sliced(rewriter, self.base, kept), self.cos, self.sin, like=root,
            rotary_dim=len(self.turned), interleaved=self.interleaved, inverse=self.inverse,
            dtype=dtype(end),
        )  # fmt: skip
        new.meta["val"] = like.to(dtype(end))
        if self.in_pairs:
            new = reshaped(rewriter, new, shape(root))
        return {end: replayed(rewriter, new, views)}

    def _with_tail(self, extra: Sequence[Node]) -> tuple[Node, range]:
        """The node that holds the whole head again, and the columns of `base` that went into it."""
        root, base, turned = self.root, self.base, self.turned
        if not extra:
            root = narrowed(root)
            user = sole_user(written := root)
            if is_call(user, aten.copy.default) and operand(user, 1) is root:
                is_whole = _keeps_precision(root, user) and same_shape(shape(user), shape(root))
                written, user = user, sole_user(user) if is_whole else None
            if is_call(user, aten.slice_scatter.default) and operand(user, 1) is written:
                source, whole = columns(operand(user))
                dim, start = argument(user, 2, "dim", 0), argument(user, 3, "start") or 0
                leads = source is base and whole[: len(turned)] == turned
                if (
                    leads
                    and is_last_dim(user, dim)
                    and (start, argument(user, 5, "step", 1)) == (0, 1)
                ):
                    return narrowed(user), whole
            is_cat = is_call(user, CAT) and is_last_dim(user, argument(user, 1, "dim", 0))
            if user is None or not is_cat or len(operand(user)) != 2:
                return root, turned
            if operand(user)[0] is not root or not _keeps_precision(root, user):
                return root, turned
            whole_head, tail = user, operand(user)[1]
        else:
            whole_head, tail = root, extra[0]
        source, rest = columns(tail)
        if source is not base and is_float_cast(tail) and dtype(tail) == dtype(whole_head):
            source, rest = columns(operand(tail))
        if source is base and rest == range(turned.stop, turned.stop + len(rest)):
            return narrowed(whole_head), range(turned.start, turned.stop + len(rest))
        if extra:
            raise Refusal("the rotated channels are joined with those of another tensor")
        return root, turned


def _keeps_precision(part: Node, whole: Node) -> bool:
    return dtype(part) in (torch.float32, dtype(whole))


def _up_to_narrowing(root: Node) -> tuple[list[Node], Node]:
    """The views of a float32 result, and the cast to 16 bits that alone reads them, if one does."""
    views: list[Node] = []
    node = root
    while dtype(root) == torch.float32 and (user := sole_user(node)) is not None:
        if is_float_cast(user):
            return views, user
        if not (is_rearrangement(user) or is_call(user, aten.expand.default)):
            break
        views.append(node := user)
    return [], root


def flattened(pairs: Node) -> Node | None:
    """`pairs.flatten(-2)`, if that is all that happens to `pairs`, but for a cast to 16 bits."""
    flat = sole_user(narrowed(pairs))
    fits = is_call(flat, *RESHAPES) and same_shape(shape(flat)[:-1], shape(pairs)[:-2])
    return flat if fits else None


def stacked(node: Any) -> tuple[Node, Node] | None:
    """a and b, if `node` is `stack((a, b), -1)`."""
    if not is_call(node, CAT) or width(node) != 2 or len(operand(node)) != 2:
        return None
    fits = is_last_dim(node, argument(node, 1, "dim", 0)) and all(
        is_call(piece, *RESHAPES) and same_shape(shape(operand(piece)), shape(node)[:-1])
        for piece in operand(node)
    )
    return (operand(operand(node)[0]), operand(operand(node)[1])) if fits else None


def paired(a: Node, b: Node, interleaved: bool) -> tuple[Node, range] | None:
    """The tensor and columns whose pairs have first channels `a` and second channels `b`."""
    (base, first), (other, second) = columns(a), columns(b)
    turned, half = range(first.start, first.start + 2 * len(first)), len(first)
    wanted = (turned[::2], turned[1::2]) if interleaved else (turned[:half], turned[half:])
    return (base, turned) if base is other and half and (first, second) == wanted else None
