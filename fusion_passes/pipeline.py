"""The Inductor pass that runs a selection of our passes over a post-grad graph."""

import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node

from fusion_kernels.cards.card import Card
from fusion_kernels.cards.names import card_named
from fusion_passes.cache_key import cache_key, identify
from fusion_passes.inbox import Inbox
from fusion_passes.origins import source_line
from fusion_passes.own_rules import apply_own
from fusion_passes.report import Report, Skip
from fusion_passes.selection import Unbuilt, is_forced, select
from fusion_patterns import passes as table
from fusion_patterns.engine.parameters import parameters_key
from fusion_patterns.engine.run import Run
from fusion_patterns.engine.step import Step
from fusion_patterns.idioms.attention.mask_ranges import share_mask_ranges
from fusion_patterns.idioms.cache_lengths import batch_length_updates
from fusion_patterns.idioms.cache_writes import separate_caches
from fusion_patterns.idioms.sweeps import sweeps


class Pipeline(CustomGraphPass):
    """Usable as Inductor's `post_grad_custom_post_pass`. It keeps no graph and no tensor."""

    def __init__(
        self,
        passes: str | Iterable[Any] = ("all",),
        force: bool = False,
        card: Card | str | None = None,
        strict: bool = False,
    ) -> None:
        self.selection = select(passes)
        self.force = force or is_forced()
        self.strict = strict or os.environ.get("FUSION_PASSES_STRICT") == "1"
        """Whether a rule's exception fails the compilation, instead of costing its site."""
        self.card = None if card is None else card_named(card)
        """The card to decide for, if not the one that the graph's tensors are on."""
        self.seconds = 0.0
        """The CPU time that the passes have taken."""
        self._inbox = Inbox()
        self.matched_count = 0
        """The sites in the latest graph."""
        for own in self.selection.own:
            if isinstance(own, Step):
                own.anchors  # noqa: B018  A pattern that cannot be read fails here, by its name.
            elif isinstance(own, Unbuilt) and not hasattr(self, "build"):
                raise TypeError(
                    f"{own.name} takes {own.parameters[0]!r}. Pass an instance, or if that is "
                    "vLLM's config, name the class in custom_passes"
                )
        self._own_keys = [identify(own) for own in self.selection.own]

    def uuid(self) -> str:
        self._inbox.claim(self._counter_prefix())  # On a cache hit, Inductor calls nothing else.
        return cache_key(self._identity(), parameters_key())

    def _identity(self) -> str:
        options = self.selection.names, self._own_keys, self.force, self.card, self.strict
        return cache_key(type(self).__qualname__, *options)

    def rules(self) -> list[Step]:
        """Every fusing rule, in the order in which they run."""
        return table.rules()

    def own_passes(self) -> Sequence[Any]:
        """The user's rules and passes for the graph being compiled."""
        return self.selection.own

    def is_applicable_for_range(self, compile_range: Any) -> bool:
        """For vLLM's pass manager. The rules decide by the range themselves."""
        return True

    def token_range(self) -> range | None:
        """The token counts that the graph being compiled will serve, if guards do not say."""
        return None

    def admits(self, name: str, node: Node) -> bool:
        """Asked before each site of the pass `name` is rewritten."""
        return True

    def note(self, name: str, node: Node, reason: str | None) -> None:
        """Told of each site that was fused, and of each near miss with its reason."""

    def __call__(self, graph: Graph) -> None:
        started = time.thread_time()
        self._inbox.post(self._counter_prefix(), self.rewrite(graph))
        self.seconds += time.thread_time() - started

    @property
    def report(self) -> Report:
        """Everything compiled with this pass so far, from a cache or not."""
        self._inbox.kept.add(self.take_new_reports())
        return self._inbox.kept

    def take_new_reports(self) -> Report:
        return self._inbox.take(self._counter_prefix())

    def _counter_prefix(self) -> str:
        return f"fusion_passes {self._identity()[:16]} "

    def rewrite(self, graph: Graph) -> Report:
        report = Report()

        def record(name: str, node: Node, reason: str | None) -> None:
            self.note(name, node, reason)
            if reason is None:
                report.counts[name] += 1
            else:
                report.skipped.append(Skip(name, reason, node.name, source_line(node)))

        # The user's traced rules come first: they are written against the graph as it was traced.
        for own in (own_passes := self.own_passes()):
            if not isinstance(own, Step):
                for outcome in apply_own(own, graph, self.strict, self.admits):
                    record(*outcome)

        own_rules = [own for own in own_passes if isinstance(own, Step)]
        selected = [*self.selection.names, *(rule.name for rule in own_rules)]
        reported_as = table.reporters(self.selection.names)
        if selected:
            run = Run(
                graph, selected, self.force, self.card, self.token_range(), self.strict, self.admits
            )
            built_in = [rule for rule in self.rules() if rule.name in reported_as]
            run.rewrite(sweeps, own_rules + built_in)  # Ours would take what theirs look for.
            separate_caches(graph)
            batch_length_updates(graph)
            share_mask_ranges(graph)
            reported_as |= {rule.name: rule.name for rule in own_rules}
            for name, node in run.fused:
                record(name, node, None)
            for name, reason, node in reversed(run.near_misses):
                if name in reported_as:
                    record(reported_as[name], node, reason)
        self.matched_count = report.counts.total()
        return report


class QKNormRopeFusionPass(Pipeline):
    """`qk_norm_rope` alone, for Inductor's `post_grad_custom_post_pass` or a list of passes."""

    def __init__(self, force: Any = False, vllm_config: Any = None) -> None:
        """Like vLLM's passes it takes a config, in either place, though it needs none."""
        super().__init__(["qk_norm_rope"], isinstance(force, int) and bool(force))
