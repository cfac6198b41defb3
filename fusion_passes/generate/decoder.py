"""One model's buffers and compiled steps, and the loop that runs a step ahead of the host."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit
from transformers.generation import GenerateDecoderOnlyOutput

from fusion_kernels.sampling.race import UNDRAWABLE
from fusion_passes.generate import cuda
from fusion_passes.generate.cache import slots_for
from fusion_passes.generate.chooser import Form
from fusion_passes.generate.program import Program
from fusion_passes.generate.progress import compile_progress
from fusion_passes.generate.refusal import Declined, first_line, require
from fusion_passes.generate.request import Request
from fusion_passes.generate.settings import Settings
from fusion_passes.generate.step import Start, State

_HEADROOM = 256
"""The new tokens that get slots at first. `max_new_tokens` is often far above what a text takes."""
_SLACK = 4
"""Buffers of an earlier call are kept if they are at most so many times too large."""


class Decoder:
    def __init__(self, backend: Any, note: Callable[[str], None]) -> None:
        self._backend, self._note = backend, note
        self._state: State | None = None
        self._programs: dict[str, Program] = {}
        self._refusals: dict[str, str] = {}

    def decode(self, request: Request, settings: Settings) -> Any:
        """If it raises `Declined`, no more than the prefill has happened."""
        model, steps = request.model, settings.max_new_tokens - 1
        request.prefilled = model._prefill(request.input_ids, request.config, request.arguments)
        with _decoding(model), self._borrowing_weights():
            start = Start.after_prefill(request, steps)
            form = Form.of(settings, start.logits, self._backend.pipeline)
            try:
                state, program = self._prepare(start, settings, form)
            except torch.OutOfMemoryError:
                self.release()
                raise Declined("there is no memory for the loop's buffers") from None
            if form.samples:
                with cuda.CAPTURE_LOCK:
                    state.chooser.seed()
            state.advance(start.logits, form)
            tokens, states = self._loop(start, steps, state, program)
        if request.shows_cache and len(tokens) > 1:
            state.cache.store(request.cache, start.length, start.length + len(tokens) - 1, states)
            cuda.finish(state.tokens.device)
        if request.streamer is not None:
            request.streamer.end()
        new = torch.tensor(tokens, device=request.input_ids.device)
        sequences = torch.cat([request.input_ids, new.T], dim=1)
        if not request.config.return_dict_in_generate:
            return sequences
        fields = GenerateDecoderOnlyOutput.__dataclass_fields__
        cache_name = "cache" if "cache" in fields else "past_key_values"
        return GenerateDecoderOnlyOutput(sequences=sequences, **{cache_name: request.cache})

    def release(self) -> None:
        """Give back the buffers and CUDA graphs. Compiled code is kept."""
        self._unbind()
        self._state = None

    @contextlib.contextmanager
    def _borrowing_weights(self) -> Iterator[None]:
        try:
            yield
        finally:
            for program in self._programs.values():
                program.drop_inputs()

    def _loop(
        self, start: Start, steps: int, state: State, program: Program
    ) -> tuple[list[list[int]], list[Tensor]]:
        """Each step's tokens, and the recurrent states before the last of them was fed in.

        The step for the next token is queued before a token is read. So one step may run past the
        end. Its cache entries are left behind, and the states from before it have been put aside.
        """
        request, tokens = start.request, list[list[int]]()
        boxes = [cuda.Mailbox(row) for row in state.chooser.results]
        states = state.cache.states() if request.shows_cache else []
        aside = [torch.empty_like(each) for each in states]
        boxes[0].post()
        for index in range(steps + 1):
            if index < steps:
                if start.length and start.length + index == state.slots:
                    self._grow(request.model, state, program)
                if states:
                    torch._foreach_copy_(aside, states)
                program.run()
                boxes[1 - index % 2].post()
            *row, goes_on, has_failed = boxes[index % 2].read()
            if has_failed:
                raise RuntimeError(UNDRAWABLE.value)
            tokens.append(row)
            if request.streamer is not None:
                request.streamer.put(torch.tensor(row, device="cpu"))
            if not goes_on:
                break
        return tokens, aside if len(tokens) <= steps else states

    def _prepare(self, start: Start, settings: Settings, form: Form) -> tuple[State, Program]:
        model, signature = start.request.model, start.signature()
        if refusal := self._refusals.get(key := repr((signature, form))):
            raise Declined(refusal)
        if self._state is None or self._state.signature != signature:
            self.release()
            self._state = State(start)
        state = self._state
        needed = start.length + min(settings.max_new_tokens - 1, _HEADROOM)
        if not needed <= state.slots <= _SLACK * slots_for(needed):
            self._resize(state, slots_for(needed))
        state.chooser.load(settings, start.request.input_ids)
        try:
            if key not in self._programs:
                self._programs[key] = self._build(start, state, form)
                self._backend.report.counts.update(["generate"] + ["sampling"] * form.is_fused)
                state.chooser.load(settings, start.request.input_ids)
            state.load(start)
            self._programs[key].bind(model, state)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.release()
            cause = getattr(error, "inner_exception", error)
            if self._backend.pipeline.strict and cause is not error and type(cause) is not Declined:
                raise
            self._refusals[key] = _reason(cause)
            raise Declined(self._refusals[key]) from None
        return state, self._programs[key]

    def _build(self, start: Start, state: State, form: Form) -> Program:
        program = Program(self._backend, form, self._note)
        with compile_progress() as begin:
            state.load(start)
            program.bind(start.request.model, state, lambda: begin("compiling it"))
            begin("checking it")
            _compare_with_stock(start, state)
            begin("warming it up")
            state.load(start)
            program.run()
        return program

    def _grow(self, model: Any, state: State, program: Program) -> None:
        self._resize(state, slots_for(state.slots + 1))
        try:
            program.bind(model, state)
        except Declined as error:  # Tokens have been streamed, so no other loop can start over.
            raise RuntimeError(f"cannot go on with a larger cache: {error}") from None

    def _resize(self, state: State, slots: int) -> None:
        cuda.finish(state.tokens.device)  # A graph that is let go must have ended.
        self._unbind()
        self._state = None  # An interrupt would leave its layers with different sizes.
        state.resize(slots)
        self._state = state

    def _unbind(self) -> None:
        for program in self._programs.values():
            program.unbind()


@contextlib.contextmanager
def _decoding(model: Any) -> Iterator[None]:
    """Buffers outlive a call, so they are no inference tensors, and no step is left running."""
    device = model.device
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.cuda.device(device if device.type == "cuda" else -1),
        getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)(),
    ):
        try:
            yield
        finally:
            cuda.finish(device)


def _compare_with_stock(start: Start, state: State) -> None:
    """Catch a model that takes the size of its cache, or of its mask, for the text's length."""
    request, model = start.request, start.request.model
    state.tokens.copy_(start.logits.argmax(-1, keepdim=True))
    for name, x in start.per_token().items():
        state.per_token[name].copy_(x)
    ids = torch.cat([request.input_ids, state.tokens.to(request.input_ids.device)], dim=1)
    arguments = start.arguments | {request.cache_name: copy.deepcopy(request.cache)}
    inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **arguments)
    expected = model(**inputs, return_dict=True).logits[:, -1]
    ours, theirs = (x.float().nan_to_num(0, 0, 0) for x in (state.forward(model), expected))
    # Rounding may move a quantiser's step or a router's choice, so only a gross error can be told.
    allowed = 0.2 if model.dtype.itemsize < 4 else 0.02
    agrees = (ours - theirs).norm() <= allowed * theirs.norm()
    require(agrees, "the model gives other logits with a cache of fixed size")


def _reason(error: BaseException) -> str:
    if isinstance(error, Declined):
        return str(error)
    if isinstance(error, FailOnRecompileLimitHit):
        return "the model has changed more often than Dynamo's recompile_limit allows"
    return f"the step cannot be made one graph: {first_line(error)}"
