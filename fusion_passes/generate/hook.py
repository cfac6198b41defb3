"""The callable for `generate(custom_generate=...)`."""

import inspect
import logging
import threading
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor
from transformers import GenerationMixin

from fusion_passes.compile.backend import backend
from fusion_passes.generate import stock
from fusion_passes.generate.decoder import Decoder
from fusion_passes.generate.refusal import Declined, require
from fusion_passes.generate.request import Request, check_model, check_options
from fusion_passes.generate.settings import read_settings
from fusion_passes.report import Report, Skip

log = logging.getLogger("fusion_passes")
_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__


class DecodeLoop:
    """Pass it to `generate()` as `custom_generate=`, and keep it: it holds the compiled steps.

    `passes` and `force` are those of `backend()`. Without `force`, only a GPU gets this loop.
    """

    def __init__(self, passes: str | Iterable[Any] = ("all",), force: bool = False) -> None:
        self._options = passes, force
        self._backend = backend(passes, force)
        self._forward = stock.CompiledForward(self._backend, partial(_note, self.report))
        self._decoders: weakref.WeakKeyDictionary[Any, Decoder] = weakref.WeakKeyDictionary()
        self._turn = threading.RLock()
        self._is_running = False

    @property
    def report(self) -> Report:
        """What has been fused, and under `generate` each reason for taking transformers' loop."""
        return self._backend.report

    def __reduce__(self) -> Any:
        """A copy starts afresh."""
        return type(self), self._options

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        streamer, assistant, synced_gpus = _withheld_arguments()
        mode = generation_config.get_generation_mode(assistant)
        if stock.method_of(generation_config, assistant) not in ("_sample", "_beam_search"):
            raise ValueError(
                f"transformers does not give a custom_generate callable what {mode.value} needs. "
                "Leave custom_generate out, or use fusion_passes.accelerate(model)"
            )
        if streamer is not None:
            model._validate_generation_mode(mode, generation_config, {"streamer": streamer})
        request = Request(
            model, input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs,
            streamer, synced_gpus,
        )  # fmt: skip
        with self._turn:
            if self._is_running:
                self._decline("generate() was called from within generate()")
                return stock.run_stock(request)
            try:
                self._is_running = True
                return self._serve(request)
            finally:
                self._is_running = False

    def _serve(self, request: Request) -> Any:
        model, config, is_compileable = request.model, request.config, False
        try:
            check_model(request, self._backend.pipeline.force)
            is_compileable = True
            require(stock.method_of(config) == "_sample", "the search has beams")
            check_options(request)
            prompt = request.input_ids.shape[1]
            settings = read_settings(request.processors, request.criteria, config, prompt)
            if settings.max_new_tokens == 1:  # There is no step to compile.
                return stock.run_stock(request)
            if model not in self._decoders:
                self._decoders[model] = Decoder(self._backend, partial(_note, self.report))
            return self._decoders[model].decode(request, settings)
        except Declined as declined:
            reason = str(declined)
        if is_compileable and not self._forward.has_failed and stock.can_compile(request):
            self._decline(reason, "with our backend")
            return self._forward.run(request)
        self._decline(reason)
        return stock.run_stock(request)

    def _decline(self, reason: str, how: str = "unchanged") -> None:
        _note(self.report, f"{reason}; transformers' loop runs {how}")

    def _release(self) -> None:
        with self._turn:
            self._decoders.clear()


def _note(report: Report, reason: str) -> None:
    if (skip := Skip("generate", reason)) not in report.skipped:
        log.info("skipped generate: %s", reason)
        report.skipped.append(skip)


def _withheld_arguments() -> tuple[Any, Any, bool]:
    """`generate()`'s `streamer`, `assistant_model` and `synced_gpus`.

    It passes none of them to a callable, though it has already sent the prompt to the streamer,
    whose reader would wait for ever. So they are read from its frame.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _GENERATE:
        frame = frame.f_back
    if frame is None:
        raise TypeError("a DecodeLoop is called by transformers: generate(custom_generate=loop)")
    given = frame.f_locals
    usual = given["self"]._extract_generation_mode_kwargs(
        None, {}, given["synced_gpus"], None, None
    )
    return given["streamer"], given["assistant_model"], bool(usual["synced_gpus"])
