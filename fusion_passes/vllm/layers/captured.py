"""Rewritten decoder layers, in place while vLLM captures its full CUDA graphs.

vLLM runs each batch size once before it captures it. In that warm-up a layer runs as it is, and is
then traced, compiled and checked. The capture records the rewritten layer's kernels.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from vllm import forward_context

from fusion_passes.report import Report, Skip
from fusion_passes.vllm.inductor_pass import VllmPass, logger
from fusion_passes.vllm.known import replaced_method
from fusion_passes.vllm.layers.calls import Attributes, Call, Declined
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


class Forward:
    """In place of one layer's `forward`."""

    def __init__(self, layer: nn.Module, kinds: Kinds, sizes: set[int]) -> None:
        self.layer, self.kinds, self.sizes = layer, kinds, sizes
        self.captured: dict[int, Report] = {}
        """What each CUDA graph got, by its number of tokens."""
        self._attributes: Attributes | None = None
        self._members: list[Member] = []
        self._untraced: dict[str, Declined] = {}
        self._ready: dict[tuple[str, int], tuple[Callable[..., Any], Report] | Declined] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        theirs, call = type(self.layer).forward.__get__(self.layer), Call(args, kwargs)
        if call.tokens not in self.sizes or not _is_whole_step():
            return theirs(*args, **kwargs)
        if not torch.cuda.is_current_stream_capturing():
            results = theirs(*args, **kwargs)  # First, so that what it sets up lazily is real.
            self._prepare(call)
            return results
        try:
            run, self.captured[call.tokens] = self._prepared(call)
        except Declined as stop:
            skip = Skip(NAME, stop.reason, source=stop.source)
            self.captured[call.tokens] = Report(skipped=[skip])
            return theirs(*args, **kwargs)
        return run(call.tensors) if self.captured[call.tokens].counts else theirs(*args, **kwargs)

    def _prepared(self, call: Call) -> tuple[Callable[..., Any], Report]:
        found = self._ready.get((call.signature(), call.tokens))
        if found is None or self._attributes is None:
            raise Declined("vLLM captured it without a warm-up, in which it would be checked")
        if isinstance(found, Declined):
            raise found
        if self._attributes.have_changed():
            raise Declined("its attributes changed after it was traced")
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

    def _rewrite(self, call: Call, signature: str) -> tuple[Callable[..., Any], Report]:
        member = next((x for x in self._members if x.kind.serves(signature, call.tokens)), None)
        if member is None:
            if signature in self._untraced:
                raise self._untraced[signature]
            try:
                self._members.append(member := self.kinds.join(self.layer, call))
            except Declined as stop:
                self._untraced[signature] = Declined(stop.reason, stop.source)
                raise
        member.check(call)
        return member.run, member.kind.report


def _is_whole_step() -> bool:
    """Piecewise graphs serve prefills too, and break where a graph of ours could not."""
    if not forward_context.is_forward_context_available():
        return False
    return forward_context.get_forward_context().cudagraph_runtime_mode.name != "PIECEWISE"


class CapturedLayers:
    """All decoder layers of one model, from before vLLM's warm-up until `finish`."""

    def __init__(self, model: nn.Module, config: Any, ours: VllmPass) -> None:
        self.kinds = Kinds(ours, config.compilation_config.inductor_compile_config)
        self._forwards: list[Forward] = []
        self._left, self._undos = Report(), contextlib.ExitStack()
        for layer in dict.fromkeys(decoder_layers(model, config)):
            if reason := replaced_method(layer, "forward"):
                self._left.skipped.append(Skip(NAME, reason))
            else:
                self._forwards.append(forward := Forward(layer, self.kinds, captured_sizes(config)))
                self._undos.callback(takeover.replace(layer, "forward", forward))
        if not self._forwards and not self._left.skipped:
            self._left.skipped.append(Skip(NAME, "the model has no list of decoder layers"))

    def finish(self) -> Report:
        """Give the layers back, and say what the smallest graph got and where others got less."""
        self._undos.close()
        total = self._left
        for forward in self._forwards:
            unseen = Report(skipped=[Skip(NAME, "no full CUDA graph has called its forward")])
            first, *later = sorted(forward.captured.items()) or [(0, unseen)]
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
