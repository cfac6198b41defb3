"""Sorting decoder layers into kinds, each of which is traced, compiled and checked once."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fusion_passes.report import Report
from fusion_passes.vllm.inductor_pass import VllmPass, logger
from fusion_passes.vllm.layers import checking
from fusion_passes.vllm.layers.calls import Call, Declined
from fusion_passes.vllm.layers.compiling import compile_layer
from fusion_passes.vllm.layers.tracing import Leaked, Trace, in_words, rehearse, trace


@dataclass
class Kind:
    signature: str
    trace: Trace
    script: list[str]
    compiled: Callable[..., Any] | Declined
    report: Report
    verdicts: dict[int, Declined | None] = field(default_factory=dict)
    """The outcome of the check, by the number of tokens."""

    def serves(self, signature: str, tokens: int) -> bool:
        return signature == self.signature and self.trace.holds_for(tokens)


@dataclass
class Member:
    """One layer of a kind, with its own weights, buffers and names."""

    layer: nn.Module
    kind: Kind
    own: list[Any]

    def run(self, tensors: list[Tensor]) -> Any:
        if isinstance(self.kind.compiled, Declined):
            raise self.kind.compiled
        results = self.kind.compiled(*tensors, *self.own)
        return pytree.tree_unflatten(results, self.kind.trace.results)

    def check(self, call: Call) -> None:
        """Raises `Declined` if the kind's graph must not serve this call."""
        kind = self.kind
        if isinstance(kind.compiled, Declined):
            raise kind.compiled
        if kind.report.counts and call.tokens not in kind.verdicts:
            try:
                checking.check(self.layer, call, self.own, kind.trace.donated, self.run)
                kind.verdicts[call.tokens] = None
            except Declined as stop:
                kind.verdicts[call.tokens] = Declined(stop.reason)
        if verdict := kind.verdicts.get(call.tokens):
            raise verdict


class Kinds:
    """It must outlive the CUDA graphs, which use the kernels and constants of what it compiled."""

    def __init__(self, ours: VllmPass, settings: dict[str, Any]) -> None:
        self.ours, self.settings, self.known = ours, settings, list[Kind]()

    def join(self, layer: nn.Module, call: Call) -> Member:
        signature = call.signature()
        for kind in self.known:
            if kind.serves(signature, call.tokens):
                with contextlib.suppress(Declined):
                    own = rehearse(layer, call, kind.trace, kind.script).own
                    if kind.trace.holds_for(call.tokens):
                        return Member(layer, kind, own)
        try:
            traced = trace(layer, call)
        except Leaked:
            checking.run_idle(layer, call)
            raise
        compiled: Callable[..., Any] | Declined
        try:
            compiled, report = compile_layer(traced, self.ours, self.settings)
        except Exception as error:
            logger.debug("fusion-passes could not compile a layer", exc_info=True)
            compiled, report = Declined(f"compiling it raised {in_words(error)}"), Report()
        # A guard may have fixed the token count by now, which changes how the script spells it.
        script = rehearse(layer, call, traced, None).lines
        self.known.append(kind := Kind(signature, traced, script, compiled, report))
        return Member(layer, kind, traced.own)
