"""One run of the rules over one graph: normalise, raise, fuse, lower."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence

from torch._inductor import pattern_matcher as pm
from torch.fx import Graph, Node

from fusion_kernels.cards.card import Card, card_of
from fusion_kernels.cards.problem import Baseline
from fusion_patterns.engine.normalise import normalise
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.storage import Storage
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.widths import pin_widths
from fusion_patterns.graph.nodes import is_call, is_tensor, value

Sweeps = Callable[[Graph, bool], Iterable[Iterable[Step]]]
"""The idioms to raise in a graph, sweep by sweep, with or without the quantised ones."""

log = logging.getLogger("fusion_passes")


def _nothing_pays(card: Card) -> str | None:
    return card.loses("any_rewrite", against=Baseline.INDUCTOR)


class Run:
    """Applies rules to `graph`. A site stays if its pass is in `selected` and it pays.

    With `strict`, a rule's exception is raised instead of reported. `admits` may veto each site.
    """

    def __init__(
        self,
        graph: Graph,
        selected: Collection[str],
        force: bool,
        card: Card | None = None,
        token_range: range | None = None,
        strict: bool = False,
        admits: Callable[[str, Node], bool] = lambda name, node: True,
    ) -> None:
        self.rewriter = Rewriter(graph)
        self.near_misses: list[tuple[str, str, Node]] = []
        """The pass, the reason and the place of each."""
        self.fused: list[tuple[str, Node]] = []
        """The pass and the place of each site that stayed, or that is part of one that stayed."""
        self._selected, self._force, self._card = selected, force, card
        self._token_range, self._strict, self._admits = token_range, strict, admits
        self._storage = Storage(graph)
        self._raising = False

    def rewrite(self, sweeps: Sweeps, rules: Sequence[Step]) -> None:
        rewriter = self.rewriter
        try:
            # Guards outlive `restore`, and a host that gives a token range drops them.
            if self._token_range is None and self._may_fuse():
                pin_widths(rewriter.graph)
            normalise(rewriter)
            self._raising = True
            for idioms in sweeps(rewriter.graph, any(rule.reads_quantised for rule in rules)):
                self._apply(idioms)
            self._raising = False
            for rule in rules:  # One sweep each, since a rule builds on those before it.
                self._apply([rule])
            rewriter.lower()
            self._tally()
        except Exception as error:
            if self._strict:
                rewriter.restore()
                rewriter.finish()
                raise
            log.debug("the graph could not be rewritten", exc_info=True)
            reason, output = f"rewriting the graph raised {error!r}", rewriter.graph.output_node()
            self.fused, self.near_misses = [], [(name, reason, output) for name in self._selected]
        if not self.fused:
            rewriter.restore()
        rewriter.finish()

    def _may_fuse(self) -> bool:
        devices = {value(n).device for n in self.rewriter.graph.nodes if is_tensor(n)}
        cards = [self._card] if self._card else map(card_of, devices)
        return self._force or not all(map(_nothing_pays, cards))

    def _apply(self, rules: Iterable[Step]) -> None:
        graph, matcher = self.rewriter.graph, pm.PatternMatcherPass(pass_name="fusion_passes")
        for rule in rules:
            if rule.reads_complex:
                for node in [n for n in reversed(graph.nodes) if is_call(n, *rule.anchors)]:
                    self.attempt(rule, node)
            elif rule.anchors:
                anchor = pm.CallFunctionVarArgs(list(rule.anchors), users=pm.MULTIPLE)
                pm.register_graph_pattern(anchor, pass_dict=matcher)(self._handler(rule))
        matcher.apply(graph)

    def _handler(self, rule: Step) -> Callable[..., None]:
        return lambda match, *args, **kwargs: self.attempt(rule, match.nodes[0])

    def attempt(self, rule: Step, node: Node) -> None:
        rewriter = self.rewriter
        is_asked_early = self._raising and rule.gives_way
        if not rewriter.is_live(node) or (is_asked_early and rule.name not in self._selected):
            return
        try:
            if replaced := rule.replacement(rewriter, node):
                selected = not self._raising and rule.name in self._selected
                is_asked = selected or is_asked_early
                why_undone = self._why_undone(rule, replaced) if is_asked else None
                if why_undone and rule.gives_way:
                    raise Refusal(why_undone)
                if not selected or self._admits(rule.name, node):
                    rewriter.replace(rule, node, replaced, selected, why_undone)
        except Refusal as refusal:
            self.near_misses.append((rule.name, str(refusal), node))
        except Exception as error:  # A faulty rule costs its site, not the compilation.
            if self._strict:
                raise
            log.debug("%s failed at %s", type(rule).__name__, node, exc_info=True)
            self.near_misses.append((rule.name, f"the rule raised {error!r}", node))
        finally:
            rewriter.abandon()

    def _why_undone(self, rule: Step, replaced: dict[Node, Node]) -> str | None:
        card = self._card or card_of(value(next(iter(replaced))).device)
        op, target = self.rewriter.pending_op(), Target(card, self._token_range)
        if not (reason := rule.unsupported(op, target)) and not self._force:
            reason = _nothing_pays(card) or rule.unprofitable(op, target)
            reason = reason or self._storage.unprofitable(op, replaced, target)
        return reason or rule.last_check(op, target)

    def _tally(self) -> None:
        for site in self.rewriter.sites:
            if site.lowered and site.why_undone is not None:
                self.near_misses.append((site.rule.name, site.why_undone, site.anchor))
            elif site.selected and not site.lowered and not site.rule.extends:
                self.fused.append((site.rule.name, site.anchor))
