"""The engines in which decoder layers are traced. The others never import the tracer."""

from typing import Any

import torch
from vllm import envs

from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import DECODE_TOKENS, Baseline


def why_not(config: Any, device: torch.device, force: bool) -> str | None:
    """Why no layer of this engine is rewritten."""
    card = card_of(device)
    if not force and (reason := card.loses("traced_layers", against=Baseline.VLLM_LAYER)):
        return reason if card.is_measured else f"tracing its layers is off: {reason}"
    parallel = config.parallel_config
    declined = {
        "on more than one GPU": parallel.world_size * parallel.data_parallel_size > 1,
        "with LoRA": config.lora_config is not None,
        "with speculative decoding": config.speculative_config is not None,
        "with VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    return next((f"its layers are not traced {x}" for x, holds in declined.items() if holds), None)


def captured_sizes(config: Any) -> set[int]:
    compilation = config.compilation_config
    is_full = compilation.cudagraph_mode.has_full_cudagraphs()
    return {n for n in compilation.cudagraph_capture_sizes or () if is_full and n <= DECODE_TOKENS}
