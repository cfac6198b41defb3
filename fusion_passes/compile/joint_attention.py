"""Keeping Inductor's own attention rewrite, which takes look-alikes, out of an inference graph.

It runs among the joint-graph passes and has no switch. `TakeAttention` runs before it and does its
work, then respells every softmax that is left so that no pattern matches. `RestoreSoftmax` runs
after it. Only the graph is changed.
"""

from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import joint_graph
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.fx import Graph, Node

from fusion_passes.cache_key import source_digest
from fusion_patterns.graph.nodes import aten, is_call, operand
from fusion_patterns.idioms.attention.library import use_sdpa

_RESPELLED = "fusion_passes_respelled"


class _JointPass(CustomGraphPass):
    def uuid(self) -> str:
        return f"{type(self).__name__} {source_digest()}"


class TakeAttention(_JointPass):
    """For `joint_custom_pre_pass`."""

    def __call__(self, graph: Graph) -> None:
        has_product = graph.find_nodes(op="call_function", target=aten.bmm.default)
        if not (config.pattern_matcher and has_product and _denominators(graph)):
            return
        # Inductor's patterns expect these steps, which come between this pass and them.
        remove_noop_ops(graph)
        if config.joint_graph_constant_folding:
            joint_graph.constant_fold_uniform_value(graph.owning_module)
        joint_graph.early_patterns.apply(graph)
        use_sdpa(graph)
        for node in _denominators(graph):
            # A pattern matches only as many positional arguments as its own.
            if len(node.args) == 3:
                node.kwargs = {**node.kwargs, "keepdim": operand(node, 2)}
                node.args = node.args[:2]
                node.meta[_RESPELLED] = True


class RestoreSoftmax(_JointPass):
    """For `joint_custom_post_pass`. Inductor's online softmax needs the usual spelling."""

    def __call__(self, graph: Graph) -> None:
        for node in _denominators(graph):
            if node.meta.pop(_RESPELLED, False) and "keepdim" in node.kwargs:
                others = dict(node.kwargs)
                node.args, node.kwargs = (*node.args, others.pop("keepdim")), others


def _denominators(graph: Graph) -> list[Node]:
    sums = graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)
    return [node for node in sums if is_call(operand(node), aten.exp.default)]
