"""Scanning each mask once, for all the fused layers that use it."""

from typing import Any

from torch.fx import Graph, Node

from fusion_kernels.attention.dense import Attention
from fusion_kernels.attention.mask_ranges import MaskRanges
from fusion_kernels.attention.quantised import AttentionQuant
from fusion_kernels.mla.masked import MlaAttention
from fusion_patterns.graph.nodes import is_call, value

WAS = "fusion_passes_was"
"""A key in the `meta` of an attention op that a rule emitted: whether it replaced a library call,
and whether k was repeated. An op that the model itself calls has none."""


def share_mask_ranges(graph: Graph) -> None:
    scans: dict[Node, Node] = {}
    masked = (Attention.overload, AttentionQuant.overload, MlaAttention.overload)
    for node in [n for n in graph.nodes if is_call(n, *masked)]:
        mask: Any = node.kwargs.get("mask")
        if WAS not in node.meta or mask is None or "ranges" in node.kwargs:
            continue
        if mask not in scans:
            with graph.inserting_before(node):
                scans[mask] = graph.call_function(MaskRanges.overload, (mask,))
            with value(mask).fake_mode:
                scans[mask].meta["val"] = MaskRanges.overload(value(mask))
        node.kwargs = {**node.kwargs, "ranges": scans[mask], "settled_ranges": True}
