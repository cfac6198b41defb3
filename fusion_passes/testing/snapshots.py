"""A graph as short text that is the same in every supported release of torch and transformers.

It has a line for each custom op that is not the host's, and for each matrix product that is left.
An operand is named by its type and by the line that it comes from, through any views; `in` is a
graph input, and `*` anything that Inductor computes.
"""

import difflib
import operator
import os
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusion_patterns.graph.layout import is_rearrangement, storage_owner
from fusion_patterns.graph.nodes import aten, called_op, named_arguments, operand, value

_SHORT = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32", torch.int64: "i64"}
_SHORT |= {torch.float8_e4m3fn: "fp8", torch.int8: "i8"}
_HOSTS = ("aten", "prims", "inductor", "transformers", "vllm", "vllm_ir", "_C", "_c10d_functional")


def _op(node: Node) -> Any:
    op = called_op(node)
    is_custom = isinstance(op, torch._ops.OpOverload) and op.namespace not in _HOSTS
    if op is aten.mm.default and str(value(operand(node)).shape[1]) == "1":
        return None  # RoPE's angles, which are such a product on CUDA only.
    return op if is_custom or op in (aten.mm.default, aten.addmm.default) else None


def assert_snapshot(path: Path, text: str) -> None:
    """For a snapshot in a file. As with expecttest, `EXPECTTEST_ACCEPT=1` rewrites it."""
    if os.environ.get("EXPECTTEST_ACCEPT"):
        path.write_text(text)
    assert path.exists(), f"{path} does not exist; EXPECTTEST_ACCEPT=1 writes it"
    difference = difflib.unified_diff(path.read_text().splitlines(), text.splitlines(), n=0)
    assert text == path.read_text(), "\n".join(difference)


def snapshot(graph: Graph | GraphModule) -> str:
    graph = graph if isinstance(graph, Graph) else graph.graph
    names, lines, seen = dict[Any, str](), list[str](), set[Node]()

    def origin(node: Node) -> str:
        node = storage_owner(node)
        if is_rearrangement(node):
            return origin(operand(node))
        if node.target is operator.getitem and node.args[0] in names:
            return f"{names[node.args[0]]}.{node.args[1]}"
        return names.get(node, "in" if node.op == "placeholder" else "*")

    def show(item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(show, item))}]"
        if not isinstance(item, Node):
            return str(_SHORT.get(item, item))
        if not isinstance(value(item), torch.Tensor):
            return "*"
        sizes = ",".join(str(n) if str(n).isdigit() else "s" for n in value(item).shape)
        return f"{origin(item)}:{_SHORT.get(value(item).dtype, value(item).dtype)}[{sizes}]"

    def visit(node: Node) -> None:
        """Inputs first, in the order of the arguments: Inductor's own order varies."""
        if node in seen:
            return
        seen.add(node)
        for used in node.all_input_nodes:
            visit(used)
        if (op := _op(node)) is not None:
            given = named_arguments(node)
            shown = [
                f"{p.name}={show(given[p.name])}"
                for p in op._schema.arguments
                if p.name in given and given[p.name] not in (p.default_value, [])
            ]
            names[node] = f"%{len(lines)}"
            lines.append(f"{names[node]} = {op.name()}({', '.join(shown)})\n")

    visit(graph.output_node())
    return "".join(lines)
