"""The decode step, and the buffers that it reads and writes. Nothing in it waits for the device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusion_passes.generate.cache import LoopCache, cached_length, layout_of, with_any_length
from fusion_passes.generate.chooser import Chooser, Form
from fusion_passes.generate.refusal import require
from fusion_passes.generate.request import CONSTANT, PER_TOKEN, Request


@dataclass
class Start:
    """Where the prefill has left a request."""

    request: Request
    logits: Tensor
    length: int
    """The entries in the cache."""
    arguments: dict[str, Any]
    """As transformers' loop would have them for its first step."""

    @classmethod
    def after_prefill(cls, request: Request, steps: int) -> "Start":
        model, outputs = request.model, request.prefilled
        arguments = model._update_model_kwargs_for_generation(outputs, dict(request.arguments))
        require(arguments[request.cache_name] is request.cache, "the model replaces its cache")
        length = cached_length(request.cache, model.config, steps)
        mask = request.arguments.get("attention_mask")
        fits = mask is None or not length or mask.shape[1] == length
        require(fits, "the attention mask and the cache have different lengths")
        if arguments.get("position_ids") is None:  # A step past the end could leave their table.
            positions = getattr(model.config, "max_position_embeddings", None)
            require(length + steps <= (positions or torch.inf), "the text may outgrow the model")
        # A model's own preparation may go by the length, which the step does not show it.
        batch, prompt = request.input_ids.shape
        longest = request.input_ids.new_zeros(()).expand(batch, prompt + steps)
        last = model.prepare_inputs_for_generation(longest, next_sequence_length=1, **arguments)
        keeps_cache = any(each is request.cache for each in last.values())
        require(keeps_cache, "the model drops its cache at some length")
        return cls(request, outputs.logits[:, -1], length, arguments)

    def per_token(self) -> dict[str, Tensor]:
        given = {name: self.arguments.get(name) for name in PER_TOKEN}
        return {
            name: x[..., -1:].expand(*x.shape[:-2], len(self.logits), 1)
            for name, x in given.items()
            if x is not None
        }

    def constants(self) -> dict[str, Any]:
        return {name: self.arguments[name] for name in CONSTANT if name in self.arguments}

    def signature(self) -> Any:
        """Equal for two requests if one `State` can serve both."""
        tensors = {name: (x.shape, x.dtype) for name, x in self.per_token().items()}
        logits = self.logits.shape, self.logits.device
        return logits, tensors, self.constants(), layout_of(self.request.cache)


class State:
    def __init__(self, start: Start) -> None:
        (batch, vocabulary), device = start.logits.shape, start.logits.device
        self.signature = start.signature()
        self.chooser = Chooser(batch, vocabulary, device)
        self.cache = LoopCache(start.request.cache, device)
        self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=device)
        self.mask = torch.zeros(batch, 0, dtype=torch.bool, device=device)
        self.per_token = {
            name: x.new_zeros(x.shape, device=device) for name, x in start.per_token().items()
        }
        self.arguments = start.constants() | self.per_token | {start.request.cache_name: self.cache}

    @property
    def slots(self) -> int:
        return self.mask.shape[1]

    def tensors(self) -> list[Tensor]:
        """All that a step may write."""
        cache, small = self.cache, [self.tokens, *self.per_token.values()]
        small += vars(self.chooser).values()
        return [*small, *cache.entries(), *cache.lengths(), *cache.states()]

    def resize(self, slots: int) -> None:
        self.cache.resize(slots)
        mask = torch.nn.functional.pad(self.mask, (0, slots - self.slots), value=True)
        self.mask = with_any_length(mask, 1)

    def load(self, start: Start) -> None:
        """Take over the prompt. The positions are those of its last token."""
        self.cache.load(start.request.cache, start.length)
        self.mask.fill_(True)  # The causal mask hides the slots that are still to be written.
        if start.length and (given := start.request.arguments.get("attention_mask")) is not None:
            self.mask[:, : start.length] = given
        for name, x in start.per_token().items():
            self.per_token[name].copy_(x - 1 if name == "position_ids" else x)

    def forward(self, model: Any) -> Tensor:
        for entries in self.cache.entries():  # One symbol for all, so no index needs a check.
            torch._check(entries.shape[2] == self.slots)
        inputs = model.prepare_inputs_for_generation(
            self.tokens, next_sequence_length=1, attention_mask=self.mask, **self.arguments
        )
        return model(**inputs, return_dict=True).logits[:, -1]

    def advance(self, logits: Tensor, form: Form) -> None:
        """Past the end the model gets a token and a position that its tables are sure to have."""
        tokens, goes_on = self.chooser.choose(logits, form)
        self.tokens.copy_(tokens[:, None] * goes_on)
        if "position_ids" in self.per_token:
            self.per_token["position_ids"].add_(goes_on)


def step(model: Any, state: State, form: Form) -> None:
    state.advance(state.forward(model), form)
