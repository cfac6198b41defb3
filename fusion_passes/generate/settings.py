"""Reading transformers' logits processors and stopping criteria. Only exact types are known."""

from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from fusion_passes.generate.refusal import Declined, require

_WARPERS = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
)


@dataclass
class Settings:
    """How one call chooses its tokens, and when it stops."""

    samples: bool
    pad: Tensor | None
    max_new_tokens: int = 0
    end_tokens: list[Tensor] = field(default_factory=list)
    bans: list[tuple[Tensor, int]] = field(default_factory=list)
    """Tokens, and the number of new tokens that must come before any of them."""
    penalty: Any = None
    """The processor for the repetition penalty."""
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float = 0.0


def read_settings(processors: Any, criteria: Any, config: Any, prompt: int) -> Settings:
    settings = Settings(bool(config.do_sample), config._pad_token_tensor)
    stage = -1
    for each in processors:
        kind, name = type(each), type(each).__name__
        if kind in _WARPERS:
            require(settings.samples, f"{name} is given without do_sample")
            require(_WARPERS.index(kind) > stage, f"{name} is not in its usual place")
            stage = _WARPERS.index(kind)
            _read_warper(each, settings)
        else:
            _read_processor(each, settings, prompt)
            require(stage < 0, f"{name} is not in its usual place")
    limits = []
    for each in criteria:
        if type(each) is transformers.MaxLengthCriteria:
            limits.append(each.max_length - prompt)
        elif type(each) is transformers.EosTokenCriteria:
            require(settings.pad is not None, "there are end tokens but no padding token")
            settings.end_tokens.append(each.eos_token_id)
        else:
            raise Declined(f"the stopping criterion {type(each).__name__} is not known")
    require(limits, "there is no limit on the length")
    require(settings.pad is None or settings.pad.numel() == 1, "there are several padding tokens")
    settings.max_new_tokens = max(min(limits), 1)
    return settings


def _read_processor(processor: Any, settings: Settings, prompt: int) -> None:
    kind = type(processor)
    if kind is transformers.MinLengthLogitsProcessor:
        settings.bans.append((processor.eos_token_id, processor.min_length - prompt))
    elif kind is transformers.MinNewTokensLengthLogitsProcessor:
        length = processor.prompt_length_to_skip + processor.min_new_tokens
        settings.bans.append((processor.eos_token_id, length - prompt))
    elif kind is transformers.RepetitionPenaltyLogitsProcessor:
        require(settings.penalty is None, "there are two repetition penalties")
        ignored = processor.prompt_ignore_length
        is_inside = ignored is None or torch.as_tensor(ignored).max() <= prompt
        require(is_inside, "the repetition penalty ignores more than the prompt")
        settings.penalty = processor
    else:
        raise Declined(f"the logits processor {kind.__name__} is not known")


def _read_warper(warper: Any, settings: Settings) -> None:
    kind = type(warper)
    if kind is transformers.TemperatureLogitsWarper:
        settings.temperature = warper.temperature
        return
    is_plain = warper.filter_value == -torch.inf and warper.min_tokens_to_keep == 1
    require(is_plain, f"{kind.__name__} has a filter_value or min_tokens_to_keep of its own")
    if kind is transformers.TopKLogitsWarper:
        settings.top_k = warper.top_k
    elif kind is transformers.TopPLogitsWarper:
        settings.top_p = warper.top_p
    else:
        settings.min_p = warper.min_p
