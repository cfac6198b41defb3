"""A stand-in for the GPU that Humming asks about, and on which it packs its weights."""

import contextlib
import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.cards.card import HOPPER, Card
from fusion_passes.cli.hollow import as_on_cuda
from fusion_passes.vllm.hooks.imports import after_import


def stand_in(card: Card) -> None:
    after_import("humming.device", functools.partial(_describe, card))
    after_import("humming.ops.weight", _pack_nothing)
    after_import("humming.kernel.humming", _tune_nothing)
    after_import("humming.ops.input", _trace_on_the_cpu)


def _describe(card: Card, module: Any) -> None:
    major, minor = divmod(card.capability, 10)
    device = module.current_device
    device._value = SimpleNamespace(
        index=0, name=card.arch, is_ppu=False, sm_version=card.capability, sm_major=major,
        sm_minor=minor, sm_count=HOPPER.sms, max_smem_size=card.shared_memory,
    )  # fmt: skip
    module.DeviceInfo.__new__ = lambda *args, **kwargs: device
    vars(torch.cuda).update(device=contextlib.nullcontext)


def _tune_nothing(module: Any) -> None:
    """Its launch settings need the card's clocks and caches, and no graph shows them."""
    module.get_heuristics_config = lambda *args, **kwargs: {}


def _pack_nothing(module: Any) -> None:
    """Its ops still give their results the right shapes."""

    def launch(inputs: Tensor, outputs: Tensor, *args: Any, **kwargs: Any) -> None:
        outputs.zero_()

    for name in [name for name in vars(module) if name.endswith("Kernel")]:
        setattr(module, name, lambda **settings: launch)


def _trace_on_the_cpu(module: Any) -> None:
    """The fake function of its quantiser asserts that the activations are on a GPU."""
    if op := getattr(module, "_prepare_process_input_op", None):
        module.get_process_input_tuning_intervals = lambda *args: [None]
        fake = as_on_cuda()(op.__wrapped__)
        torch.library.register_fake("humming::prepare_process_input", fake, allow_override=True)
