"""`fusion-passes explain`: what is fused in each layer, what is left, and each near miss."""

from typing import Any

import torch

from fusion_kernels.cards.card import HOPPER, Card, card_of
from fusion_kernels.cards.names import card_named
from fusion_passes.cli.outcome import Answer, Failure, require_writable


def run(options: Any) -> Answer:
    require_writable(options.html)
    card = _card(options.card)
    if options.host == "vllm":  # Each host takes seconds to import.
        from fusion_passes.cli.in_vllm.process import explain
    else:
        from fusion_passes.cli.in_transformers import explain
    return explain(options, card)


def _card(name: str | None) -> Card:
    if name is None:
        return card_of(torch.device("cuda")) if torch.cuda.is_available() else HOPPER
    try:
        return card_named(name)
    except ValueError as error:
        raise Failure(str(error)) from None
