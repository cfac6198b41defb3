"""Taking the views of one tensor again, of another that has the same shape."""

from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from fusion_patterns.engine.rewriter import Rewriter


def replayed(rewriter: Rewriter, node: Node, views: Iterable[Node]) -> Node:
    for view in views:
        options: dict[str, Any] = dict(view.kwargs)
        node = rewriter.emit(view.target, node, *view.args[1:], **options)
    return node
