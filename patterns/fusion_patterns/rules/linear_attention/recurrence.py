"""A step of the gated delta rule or of Mamba2, with its gates  ->  fusion.gated_recurrence"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.linear_attention.recurrence import GatedRecurrence
from fusion_patterns.engine.target import Target
from fusion_patterns.graph.nodes import dtype, shape, static
from fusion_patterns.idioms.hybrid.recurrence import Operand, recurrence_step
from fusion_patterns.idioms.hybrid.states import checked_write, in_place, result_of
from fusion_patterns.rule import Match, Rule


class RecurrencePattern(Rule):
    name = "linear_attention"
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        rows = [torch.randn(2, 4, 16) for _ in range(3)]
        return [*rows, -torch.rand(2, 4), torch.rand(2, 4), torch.randn(2, 4, 16, 16)]

    def pattern(self, q: Any, k: Any, v: Any, decay: Any, beta: Any, state: Any) -> Any:
        return recurrence_step(q, k, v, decay, beta, state)

    def check(self, match: Match) -> None:
        match.result = result_of(match.output)
        match.operands = {name: x for name, x in match.arguments.items() if isinstance(x, Operand)}
        sources = [each.source.node for each in match.operands.values()]
        match.write = checked_write(match.state, match.new, match.result, sources)

    def rewrite(self, match: Match) -> dict[Node, Node]:
        tensors = {name: each.emit(match.rewriter) for name, each in match.operands.items()}
        call = GatedRecurrence.bind(
            **match.arguments | tensors, state=match.state, out_dtype=dtype(match.result)
        )
        return in_place(match.rewriter, call, match.result, match.write)

    def unprofitable(self, node: Node, target: Target) -> str | None:
        given: Any = node.kwargs
        widths = tuple(static(size) or 0 for size in shape(given["state"])[-2:])
        facts = {"dtype": dtype(given["v"]), "widths": widths}
        return target.loses("gated_recurrence", Baseline.INDUCTOR, shape(given["v"])[0], **facts)
