"""Temperature, top-k, top-p, min-p and a draw; or an argmax over a vocabulary  ->  fusion.sample"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.sampling.sample import SMALL_TOP_K, Sample
from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.engine.storage import is_elementwise
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import storage_owner
from fusion_patterns.graph.nodes import (
    aten,
    describe,
    dtype,
    is_call,
    leads_only_to,
    operand,
    shape,
    value,
    width,
)
from fusion_patterns.idioms.sampling import (
    SORTS,
    TOP_K,
    argmax,
    drawn,
    min_p_cut,
    tempered,
    top_k_cut,
    top_p_cut,
)
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named, optional

_FEW_ROWS = 16
_NARROWEST = 8192
"""An argmax over fewer values is taken for a router's or a classifier's."""


def _by_rows(match: Match, node: Node) -> Node:
    return reshaped(match.rewriter, node, (value(node).numel() // width(node), width(node)))


def _sampled(match: Match, logits: Node, **arguments: Any) -> dict[Node, Node]:
    fused = match.rewriter.emit_op(Sample, logits=logits, **arguments)
    tokens = match.rewriter.item(fused, 0)
    return {match.tokens: reshaped(match.rewriter, tokens, shape(match.tokens))}


def _ordering_before(scores: Node) -> Node | None:
    """A sort or a top-k of the vocabulary, among the steps between the output head and `scores`."""
    needed, node = {scores}, scores
    while node.op != "root":
        if node in needed and not is_call(node, aten.mm.default, aten.addmm.default):
            if is_call(node, *SORTS, TOP_K) and width(operand(node)) == width(scores):
                return node
            needed.update(node.all_input_nodes)
        node = node.prev
    return None


class _Sampling(Rule):
    name = "sampling"
    gives_way = True

    def unprofitable(self, node: Node, target: Target) -> str | None:
        return target.loses("sample", Baseline.INDUCTOR, shape(operand(node))[0])


class DrawPattern(_Sampling):
    """The graph's own noise is used, or that which `multinomial` would draw, so tokens are kept."""

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(2, 100), torch.rand(2, 100)]

    def pattern(
        self, logits: Any, noise: Any, temperature: Any = 0.7, k: Any = 20, dropped: Any = 0.2,
        share: Any = 0.05,
    ) -> Any:  # fmt: skip
        scores = optional(tempered(logits, temperature))
        scores = named(optional(top_k_cut(scores, k)), "after_k")
        scores = named(optional(top_p_cut(scores, dropped)), "after_p")
        return drawn(named(optional(min_p_cut(scores, share)), "after_min_p"), noise)

    def check(self, match: Match) -> None:
        if not width(match.logits):
            raise Refusal("the size of the vocabulary is symbolic")
        cuts = [(match.k, match.after_k), (match.dropped, match.after_p)]
        cuts += [(match.share, match.after_min_p), (True, match.chances)]
        first = next(node for setting, node in cuts if setting is not None)
        if not leads_only_to(first, match.results[0]):
            raise Refusal("the cut scores or their probabilities have a second consumer")
        if left := _ordering_before(match.logits):
            raise Refusal(
                f"{describe(left)} is not part of a top-k, top-p or min-p as transformers spells "
                "them, in that order and after the temperature"
            )

    def rewrite(self, match: Match) -> dict[Node, Node]:
        logits = _by_rows(match, match.logits)

        def setting(given: Any, kind: torch.dtype = torch.float32, complement: bool = False) -> Any:
            """Also from a number, or from the CPU tensor that Dynamo makes of one that changes."""

            def spread(x: Tensor, given: Any) -> Tensor:
                given = given.flatten() if isinstance(given, Tensor) and given.dim() else given
                values = (x.new_ones(x.shape[:1], dtype=kind) * given).to(kind)
                return 1 - values if complement else values

            return None if given is None else match.call(spread, logits, given)

        if match.noise is None:
            kind = dtype(match.chances)
            blank = match.call(lambda x: x.new_empty(x.shape, dtype=kind), logits)
            noise = match.rewriter.emit(aten.exponential.default, blank)
        else:
            noise = _by_rows(match, match.noise)
        return _sampled(
            match, logits, noise=noise, temperature=setting(match.temperature),
            top_k=setting(match.k, torch.int64), top_p=setting(match.dropped, complement=True),
            min_p=setting(match.share), check_rows=match.noise is None,
            small_top_k=0 < (match.k or 0) <= SMALL_TOP_K,
        )  # fmt: skip


class ArgmaxPattern(_Sampling):
    """Inductor gives each row to one block."""

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(2, _NARROWEST)]

    def pattern(self, logits: Any) -> Any:
        return argmax(logits)

    def rewrite(self, match: Match) -> dict[Node, Node] | None:
        if (width(match.logits) or 0) < _NARROWEST:
            return None
        return _sampled(match, _by_rows(match, match.logits))

    def unprofitable(self, node: Node, target: Target) -> str | None:
        """With few rows the whole GPU stores an operand sooner than one block would compute it."""
        is_computed = is_elementwise(storage_owner(logits := operand(node)))
        if is_computed and not target.is_at_most(shape(logits)[0], _FEW_ROWS):
            return f"above {_FEW_ROWS} rows, Inductor's kernel gains by not storing its operand"
        return super().unprofitable(node, target)
