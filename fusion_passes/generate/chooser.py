"""From logits to the next tokens and the stop test, with all settings in device buffers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline, Count, Problem
from fusion_kernels.sampling.sample import SMALL_TOP_K, WIDEST, Sample
from fusion_passes.generate.settings import Settings
from fusion_passes.pipeline import Pipeline


class Form(NamedTuple):
    """The part of the settings that compiled code depends on."""

    penalises: bool
    samples: bool
    has_top_k: bool
    small_top_k: bool
    has_top_p: bool
    is_fused: bool
    """Whether `fusion.sample` runs, and not its reference."""

    @classmethod
    def of(cls, settings: Settings, logits: Tensor, pipeline: Pipeline) -> "Form":
        rows, vocabulary = logits.shape
        card = card_of(logits.device)
        loses = card.loses("sample", Problem(Count(rows)), against=Baseline.INDUCTOR)
        is_possible = "sampling" in pipeline.selection.names and vocabulary <= WIDEST
        return cls(
            penalises=settings.penalty is not None,
            samples=settings.samples,
            has_top_k=(settings.top_k or vocabulary) < vocabulary,
            small_top_k=0 < (settings.top_k or 0) <= SMALL_TOP_K,
            has_top_p=settings.top_p is not None,
            is_fused=is_possible and (pipeline.force or not loses),
        )


class Chooser:
    def __init__(self, batch: int, vocabulary: int, device: torch.device) -> None:
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.penalty, self.temperature = zeros(torch.float32), zeros(torch.float32)
        self.top_p, self.min_p = zeros(torch.float32), zeros(torch.float32)
        self.top_k, self.pad = zeros(torch.int64), zeros(torch.int64)
        self.seeds = zeros(torch.int64, batch, 2)
        self.is_end = zeros(torch.bool, vocabulary)
        self.earliest = zeros(torch.int32, vocabulary)
        """The first step at which each token may be chosen."""
        self.is_seen = zeros(torch.bool, batch, vocabulary)
        self.has_ended = zeros(torch.bool, batch)
        self.step = zeros(torch.int64)
        self.results = zeros(torch.int64, 2, batch + 2)
        """For the host: the tokens, whether any row goes on, and whether a draw was impossible.

        Even and odd steps have a row each, so that one is copied while the next step runs.
        """

    def load(self, settings: Settings, prompt: Tensor) -> None:
        device = self.step.device
        tokens = torch.arange(len(self.is_end), device=device)
        for buffer in (self.is_end, self.earliest, self.has_ended, self.step):
            buffer.zero_()
        for ends in settings.end_tokens:
            self.is_end |= torch.isin(tokens, ends.to(device))
            self.pad.copy_(torch.as_tensor(settings.pad).reshape(()))
        for banned, steps in settings.bans:
            earliest = torch.isin(tokens, banned.to(device)) * min(steps, 2**31 - 1)
            self.earliest.copy_(self.earliest.maximum(earliest))
        if settings.penalty is not None:
            self.penalty.fill_(settings.penalty.penalty)
            # Releases differ in which tokens of a prompt count, so the processor is asked.
            ones = torch.ones(self.is_seen.shape, dtype=torch.float32, device=device)
            self.is_seen.copy_(settings.penalty(prompt.to(device), ones) != 1)
        if settings.samples:
            self.temperature.fill_(settings.temperature)
            self.top_k.fill_(min(settings.top_k or 1, len(tokens)))
            self.top_p.fill_(settings.top_p or 0)
            self.min_p.fill_(settings.min_p)

    def seed(self) -> None:
        """The one draw that a call takes from PyTorch's generator."""
        self.seeds.random_(2**32)

    def choose(self, logits: Tensor, form: Form) -> tuple[Tensor, Tensor]:
        """The next token of each row, and whether any row goes on after it."""
        given: dict[str, Any] = {"earliest": self.earliest, "step": self.step}
        if form.penalises:
            given |= {"seen": self.is_seen, "penalty": self.penalty}
        if form.samples:
            given |= {"seeds": self.seeds, "temperature": self.temperature, "min_p": self.min_p}
            given["top_k"] = self.top_k if form.has_top_k else None
            given["small_top_k"] = form.small_top_k
            given["top_p"] = self.top_p if form.has_top_p else None
        if logits.dtype == torch.float64:
            logits = logits.float()
        if form.is_fused:
            chosen, is_valid = torch.ops.fusion.sample(logits, **given)
        else:
            chosen, is_valid = Sample(logits, **given).reference()
        has_failed = ~is_valid.all()
        if form.penalises:
            self.is_seen.scatter_(1, chosen[:, None], True)
        tokens = torch.where(self.has_ended, self.pad, chosen)
        self.has_ended.logical_or_(self.is_end[chosen])
        goes_on = ~self.has_ended.all()
        result = torch.cat([tokens, goes_on[None].long(), has_failed[None].long()])
        is_turn = torch.arange(2, device=result.device)[:, None] == self.step % 2
        self.results.copy_(torch.where(is_turn, result, self.results))
        self.step.add_(1)
        return tokens, goes_on
