"""Rewritten decoder layers, in place while vLLM captures its full CUDA graphs.

vLLM runs each batch size once before it captures it. In that warm-up a layer runs as it is, and is
then traced, compiled and checked. The capture records the rewritten layer's kernels.
"""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from vllm import forward_context

from fusion_passes.report import Report, Skip
from fusion_passes.vllm.inductor_pass import VllmPass, logger
from fusion_passes.vllm.known import replaced_method
from fusion_passes.vllm.layers.attributes import Attributes, Snapshot, globals_of
from fusion_passes.vllm.layers.calls import Call, Declined
from fusion_passes.vllm.layers.engines import captured_sizes
from fusion_passes.vllm.layers.kinds import Kinds, Member
from fusion_passes.vllm.layers.tracing import in_words
from fusion_passes.vllm.takeovers import takeover

NAME = "layer"
"""What the summary calls a decoder layer that was left."""


def decoder_layers(module: nn.Module, config: Any) -> Iterator[nn.Module]:
    """The members of the outermost lists that hold attention, a mixer or experts."""
    known = set(map(id, config.compilation_config.static_forward_context.values()))
    if isinstance(module, nn.ModuleList) and any(id(x) in known for x in module.modules()):
        yield from (each for each in module if next(each.parameters(), None) is not None)
    else:
        for child in module.children():
            yield from decoder_layers(child, config)


def entries(layer: nn.Module) -> list[str]:
    """`forward`, and its parts or variants, which some models call in its place."""
    names = [name for name in dir(type(layer)) if name.startswith("forward")]
    return [x for x in names if inspect.isfunction(inspect.getattr_static(type(layer), x))]


class Forward:
    """In place of one of a layer's `entries`. `busy` has the layers that are being called."""

    def __init__(
        self, layer: nn.Module, method: str, kinds: Kinds, sizes: set[int], busy: set[nn.Module]
    ) -> None:
        self.layer, self.method, self.kinds = layer, method, kinds
        self.sizes, self.busy = sizes, busy
        self.captured: dict[int, Report] = {}
        """What each CUDA graph got, by its number of tokens."""
        self._attributes: Attributes | None = None
        self._written = Snapshot([])
        """The globals that the last warm-up changed, as it left them."""
        self._members: list[Member] = []
        self._untraced: dict[str, Declined] = {}
        self._ready: dict[tuple[str, int], Member | Declined] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(self.method, args, kwargs)

        def theirs() -> Any:
            return getattr(type(self.layer), self.method)(self.layer, *args, **kwargs)

        if self.layer in self.busy:
            return theirs()
        with contextlib.ExitStack() as stack:
            self.busy.add(self.layer)
            stack.callback(self.busy.remove, self.layer)
            if call.tokens not in self.sizes or not _is_whole_step():
                return theirs()
            if torch.cuda.is_current_stream_capturing():
                member = self._for_capture(call)
                return member.run(call.tokens, call.tensors) if member else theirs()
            before = globals_of(self.layer)
            results = theirs()  # First, so that what it sets up lazily is real.
            self._written = before.changes()
            self._prepare(call)
            return results

    def _for_capture(self, call: Call) -> Member | None:
        try:
            member = self._prepared(call)
        except Declined as stop:
            skip = Skip(NAME, stop.reason, source=stop.source)
            self.captured[call.tokens] = Report(skipped=[skip])
            return None
        self.captured[call.tokens] = member.kind.report
        return member if member.kind.report.counts else None

    def _prepared(self, call: Call) -> Member:
        found = self._ready.get((call.signature(), call.tokens))
        if found is None or self._attributes is None:
            raise Declined("vLLM captured it without a warm-up, in which it would be checked")
        if isinstance(found, Declined):
            raise Declined(found.reason, found.source)
        if self._attributes.have_changed():
            raise Declined("its attributes changed after it was traced")
        if self._written.have_changed():
            raise Declined(f"it sets {self._written.changed_name()} as it runs")
        found.admit(call)
        return found

    def _prepare(self, call: Call) -> None:
        if self._attributes is not None and self._attributes.have_changed():
            self._members.clear()
            self._ready.clear()
        with contextlib.suppress(Declined):  # The capture asks again, and notes the reason.
            if (key := (call.signature(), call.tokens)) not in self._ready:
                try:
                    self._ready[key] = self._rewrite(call, key[0])
                except Declined as stop:
                    self._ready[key] = Declined(stop.reason, stop.source)
                except Exception as error:
                    logger.debug("fusion-passes could not check a layer", exc_info=True)
                    self._ready[key] = Declined(f"checking it raised {in_words(error)}")
        self._attributes = Attributes(self.layer)

    def _rewrite(self, call: Call, signature: str) -> Member:
        member = next((x for x in self._members if x.kind.serves(signature, call.tokens)), None)
        if member is None:
            if earlier := self._untraced.get(signature):
                raise Declined(earlier.reason, earlier.source)
            try:
                self._members.append(member := self.kinds.join(self.layer, call))
            except Declined as stop:
                self._untraced[signature] = Declined(stop.reason, stop.source)
                raise
        member.check(call, self.kinds.positions)
        return member


def _is_whole_step() -> bool:
    """Piecewise graphs serve prefills too, and break where a graph of ours could not."""
    if not forward_context.is_forward_context_available():
        return False
    return forward_context.get_forward_context().cudagraph_runtime_mode.name != "PIECEWISE"


class CapturedLayers:
    """All decoder layers of one model, from before vLLM's warm-up until `finish`."""

    def __init__(self, model: nn.Module, config: Any, ours: VllmPass) -> None:
        # A layer's first integers are its positions, or else its tokens.
        positions = min(config.model_config.max_model_len, config.model_config.get_vocab_size())
        self.kinds = Kinds(ours, config.compilation_config.inductor_compile_config, positions)
        self._forwards: list[Forward] = []
        self._left, self._undos = Report(), contextlib.ExitStack()
        sizes, busy = captured_sizes(config), set[nn.Module]()
        for layer in dict.fromkeys(decoder_layers(model, config)):
            if reason := replaced_method(layer, *entries(layer)):
                self._left.skipped.append(Skip(NAME, reason))
                continue
            for method in entries(layer):
                self._forwards.append(forward := Forward(layer, method, self.kinds, sizes, busy))
                self._undos.callback(takeover.replace(layer, method, forward))
        if not self._forwards and not self._left.skipped:
            self._left.skipped.append(Skip(NAME, "the model has no list of decoder layers"))

    def finish(self) -> Report:
        """Give the layers back, and say what the smallest graph got and where others got less."""
        self._undos.close()
        total = self._left
        called = [each for each in self._forwards if each.captured]
        unseen = {each.layer for each in self._forwards} - {each.layer for each in called}
        total.skipped += [Skip(NAME, "no full CUDA graph has called its forward")] * len(unseen)
        for forward in called:
            first, *later = sorted(forward.captured.items())
            total.add(first[1])
            left = {
                x: n for n, report in later[::-1] for x in report.skipped if x.pass_name == NAME
            }
            total.skipped += [
                replace(skip, reason=f"at {tokens} tokens, {skip.reason}")
                for skip, tokens in left.items()
                if skip not in first[1].skipped
            ]
        self._forwards.clear()
        return total
