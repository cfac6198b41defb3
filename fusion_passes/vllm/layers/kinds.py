"""Sorting decoder layers into kinds, each of which is traced, compiled and checked once."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fusion_passes.report import Report
from fusion_passes.vllm.inductor_pass import VllmPass, logger
from fusion_passes.vllm.layers import checking
from fusion_passes.vllm.layers.calls import Call, Declined, memory_of
from fusion_passes.vllm.layers.compiling import Compiled, compile_layer
from fusion_passes.vllm.layers.idle import Idle
from fusion_passes.vllm.layers.launches import Launch
from fusion_passes.vllm.layers.script import OtherKind
from fusion_passes.vllm.layers.tracing import Leaked, Trace, in_words, rehearse, trace


@dataclass
class Kind:
    signature: str
    trace: Trace
    script: list[str]
    compiled: Compiled | Declined
    report: Report
    verdicts: dict[int, Declined | None] = field(default_factory=dict)
    """The outcome of the check, by the number of tokens."""

    def serves(self, signature: str, tokens: int) -> bool:
        return signature == self.signature and self.trace.holds_for(tokens)


@dataclass
class Member:
    """One layer of a kind, with its own weights, buffers, names and opaque calls."""

    layer: nn.Module
    kind: Kind
    own: list[Any]
    launches: list[Launch]

    def admit(self, call: Call) -> None:
        """Raises `Declined` for what neither the trace nor the check could have seen."""
        own = {memory_of(x) for x in self.own if isinstance(x, Tensor)}
        if not own.isdisjoint(map(memory_of, call.tensors)):
            raise Declined("an argument shares its memory with a buffer of the layer")

    def run(self, tokens: int, tensors: list[Tensor]) -> Any:
        if isinstance(self.kind.compiled, Declined):
            raise self.kind.compiled
        results = self.kind.compiled(tokens, self.launches, [*tensors, *self.own])
        return pytree.tree_unflatten(results, self.kind.trace.results)

    def check(self, call: Call, positions: int) -> None:
        """Raises `Declined` if the kind's graph must not serve this call."""
        kind = self.kind
        if isinstance(kind.compiled, Declined):  # A raised one would keep the call's tensors.
            raise Declined(kind.compiled.reason)
        if kind.report.counts and call.tokens not in kind.verdicts:
            try:
                idle = Idle(self.layer, call, self.own, positions)
                checking.check(idle, kind.trace.donated, functools.partial(self.run, call.tokens))
                kind.verdicts[call.tokens] = None
            except Declined as stop:
                kind.verdicts[call.tokens] = Declined(stop.reason)
            except Exception as error:
                logger.debug("fusion-passes could not check a layer", exc_info=True)
                kind.verdicts[call.tokens] = Declined(f"checking it raised {in_words(error)}")
        if verdict := kind.verdicts.get(call.tokens):
            raise Declined(verdict.reason)


class Kinds:
    """It must outlive the CUDA graphs, which use the kernels and constants of what it compiled."""

    def __init__(self, ours: VllmPass, settings: dict[str, Any], positions: int) -> None:
        self.ours, self.settings, self.known = ours, settings, list[Kind]()
        self.positions = positions
        """A check draws its positions below this."""

    def join(self, layer: nn.Module, call: Call) -> Member:
        try:
            return self._join(layer, call)
        except Leaked:
            idle = Idle(layer, call, [], self.positions)
            idle.run(call.of(layer), 0)
            raise

    def _join(self, layer: nn.Module, call: Call) -> Member:
        signature = call.signature()
        for kind in self.known:
            if kind.serves(signature, call.tokens):
                with contextlib.suppress(OtherKind):
                    found = rehearse(layer, call, kind.trace, kind.script)
                    if kind.trace.holds_for(call.tokens):
                        return Member(layer, kind, found.own, found.launches)
        traced = trace(layer, call)
        compiled: Compiled | Declined
        try:
            compiled, report = compile_layer(traced, self.ours, self.settings)
        except Declined as stop:
            compiled, report = Declined(stop.reason), Report()
        except Exception as error:
            logger.debug("fusion-passes could not compile a layer", exc_info=True)
            compiled, report = Declined(f"compiling it raised {in_words(error)}"), Report()
        # A guard may have fixed the token count by now, which changes how the script spells it.
        script = rehearse(layer, call, traced, None).lines
        self.known.append(kind := Kind(signature, traced, script, compiled, report))
        return Member(layer, kind, traced.own, traced.launches)
