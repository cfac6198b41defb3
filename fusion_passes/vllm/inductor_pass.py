"""Our pipeline as a pass for vLLM's pass manager."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Graph
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.logger import init_logger

from fusion_passes.cache_key import cache_key, identify
from fusion_passes.pipeline import Pipeline
from fusion_passes.report import Report
from fusion_passes.selection import Selection, Unbuilt
from fusion_passes.vllm import own_passes
from fusion_passes.vllm.known import batch_invariance
from fusion_passes.vllm.rules.any_layout import remove_marks
from fusion_passes.vllm.rules.latent_cache import PagedMlaCachePattern
from fusion_passes.vllm.rules.norm_moe import NormMoePattern
from fusion_passes.vllm.rules.output_gate import GateCopyPattern, OutputGatePattern
from fusion_passes.vllm.rules.paged_cache import PagedCacheFusionPattern
from fusion_patterns.engine.step import Step
from fusion_patterns.rules.activation_quant import LoneQuantisePattern
from fusion_patterns.rules.gated_activation import GatedActivationFusionPattern
from fusion_patterns.rules.mla.cache import MlaCachePattern
from fusion_patterns.rules.qk_norm_rope import QKNormRopeFusionPattern
from fusion_patterns.rules.quant_matmul import QuantMatmulPattern
from fusion_patterns.rules.rope_kv_cache import RopeKVCacheFusionPattern

# Only loggers under `vllm` reach its log.
logger = init_logger("vllm.fusion_passes")
_PAGED: dict[type, Callable[[], Step]] = {
    RopeKVCacheFusionPattern: PagedCacheFusionPattern,
    MlaCachePattern: PagedMlaCachePattern,
}
_NEXT: dict[type, Callable[[], Step]] = {
    QKNormRopeFusionPattern: GateCopyPattern,
    GatedActivationFusionPattern: OutputGatePattern,
}
"""The rules for vLLM alone that run right after another."""
_built: dict[Unbuilt, Any] = {}
"""Kept out of the pass, which is pickled with the config, since these may hold the model."""


def _is_for_this_range(own: Any) -> bool:
    applies = getattr(own, "is_applicable_for_range", lambda tokens: True)
    return applies(get_pass_context().compile_range)


class VllmPass(Pipeline, InductorPass):
    """Give it to vLLM as `inductor_compile_config["post_grad_custom_post_pass"]`.

    `after` is a pass of the user's own, to run before ours.
    """

    def __init__(
        self,
        passes: str | Iterable[Any] = ("all",),
        force: bool = False,
        after: Callable[[Graph], None] | None = None,
    ) -> None:
        super().__init__(passes, force)
        self.withheld = batch_invariance() if self.selection.names else None
        """Why none of the built-in passes that were asked for is selected."""
        if self.withheld:
            self.selection = Selection((), self.selection.own)
            logger.warning_once("fusion-passes: no built-in pass runs, because %s", self.withheld)
        self.after = after
        self._own_keys += [identify(after)] if after else []

    def build(self, config: Any) -> None:
        """In a worker whose model exists: build the user's classes that take the config."""
        for own in self.selection.own:
            if isinstance(own, Unbuilt):
                _built[own] = own_passes.build(own, config)

    def uuid(self) -> str:
        built = [_built.get(own) for own in self.selection.own if isinstance(own, Unbuilt)]
        keys = [identify(each) for each in built if hasattr(each, "uuid")]
        return cache_key(super().uuid(), *keys) if keys else super().uuid()

    def own_passes(self) -> list[Any]:
        found = []
        for own in self.selection.own:
            if isinstance(own, Unbuilt) and own not in _built:
                raise TypeError(
                    f"{own.name} takes vLLM's config, so it loads only in custom_passes"
                )
            found.append(_built[own] if isinstance(own, Unbuilt) else own)
        return list(filter(_is_for_this_range, found))

    def rules(self) -> list[Step]:
        rules = []
        for rule in super().rules():
            rules.append(_PAGED[type(rule)]() if type(rule) in _PAGED else rule)
            rules += [_NEXT[type(rule)]()] if type(rule) in _NEXT else []
        # `quant_matmul` may absorb a lone quantiser.
        products = [type(rule) for rule in rules].index(QuantMatmulPattern)
        return [*rules[:products], LoneQuantisePattern(), *rules[products:], NormMoePattern()]

    def token_range(self) -> range | None:
        tokens = get_pass_context().compile_range
        return range(tokens.start, tokens.end + 1)

    def rewrite(self, graph: Graph) -> Report:
        if self.after is not None and _is_for_this_range(self.after):
            self.after(graph)
        report = super().rewrite(graph)
        remove_marks(graph)
        self.announce(report)
        return report

    def announce(self, report: Report) -> None:
        logger.info("fusion-passes, in one graph: %s", report)
