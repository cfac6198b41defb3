"""`fusion_vllm.in_any_layout`: marks a result of a graph whose only reader takes any strides.

Sibling layers write into one tensor, so the rules copy each result that a graph returns. They do
not see a marked one as returned, and once they have run, the mark goes.
"""

import torch
from torch.fx import Graph

from fusion_passes.vllm.rules.layer_ops import define
from fusion_patterns.graph.nodes import operand

define("in_any_layout(Tensor x) -> Tensor", torch.clone, torch.empty_like)
in_any_layout = torch.ops.fusion_vllm.in_any_layout.default


def remove_marks(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=in_any_layout):
        node.replace_all_uses_with(operand(node))
        graph.erase_node(node)
