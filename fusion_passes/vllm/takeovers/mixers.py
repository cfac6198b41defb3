"""What the takeovers of a hybrid model's mixers share. A mixer hides in an opaque op of vLLM.

Decode batches, with or without drafts, take our convolution and recurrence. The states keep vLLM's
layout, so any other batch can stay with vLLM.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline, Problem
from fusion_kernels.linear_attention.lightning import MAX_HEAD_DIM
from fusion_kernels.linear_attention.short_conv import MAX_COLUMNS, ShortConv
from fusion_kernels.runtime.op import FLOATS
from fusion_passes.vllm.known import known_name
from fusion_passes.vllm.takeovers.takeover import Place, Takeover, Undo

_FIRST_SLOT = 1
"""vLLM pads a batch with slot 0, which no request owns."""


class Requests(NamedTuple):
    """A batch in which all requests decode."""

    tokens: int
    slots: Tensor
    """With drafts, a row for each request."""
    starts: Tensor | None = None
    accepted: Tensor | None = None

    def options(self, slots: Tensor) -> tuple[Any, ...]:
        """The arguments that both ops have, from `slots` to `settled`.

        Only its own layer writes a state, once in a step, and the indices are filled before it.
        """
        return slots, self.starts, None, self.accepted, _FIRST_SLOT, None, True


def _conv_state(layer: Any) -> Tensor:
    """As [slots, channels, columns]."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    return layer.kv_cache[0] if is_conv_state_dim_first() else layer.kv_cache[0].mT


class Core(ABC):
    """Takes the place of the method that holds one layer's convolution and recurrence."""

    def __init__(self, layer: Any, theirs: Any) -> None:
        from vllm.forward_context import get_forward_context

        self.context, self.layer, self.theirs = get_forward_context, layer, theirs

    @abstractmethod
    def read(self, batch: Any) -> Requests | None:
        """From the metadata of a batch without prefills, unless that stays with vLLM."""

    def requests(self) -> Requests | None:
        batches = self.context().attn_metadata
        batch: Any = batches.get(self.layer.prefix) if isinstance(batches, dict) else None
        return None if batch is None or batch.num_prefills else self.read(batch)

    def convolve(self, x: Tensor, requests: Requests) -> Tensor:
        conv, history, slots = self.layer.conv1d, _conv_state(self.layer), requests.slots
        weight = conv.weight[:, 0]
        if requests.accepted is None:  # The other columns are room for drafts.
            history = history[..., : weight.shape[1] - 1]
        options = requests.options(slots if requests.accepted is None else slots[:, 0])
        return ShortConv.run(x[: requests.tokens], weight, history, conv.bias, True, *options)


class MixerDecodes(Takeover):
    method: str
    """The one that a `Core` replaces, with its class."""
    prefills: str

    @abstractmethod
    def cell(self, layer: Any) -> tuple[int, int, int]:
        """A slot of the recurrence's state: the heads, v's size and k's size."""

    def serves(self, layer: Any) -> bool:
        found = getattr(type(layer), self.method.partition(".")[2], None)
        return known_name(found) == self.method

    def unsupported(self, place: Place) -> str | None:
        layer = place.layer
        if getattr(layer, "use_replayssm", False) or len(layer.kv_cache) != 2:
            return "the mixer keeps more than its two states, as with ReplaySSM"
        if layer.activation not in ("silu", "swish"):
            return f"the convolution's activation is {layer.activation}, not SiLU"
        if max(self.cell(layer)[1:]) > MAX_HEAD_DIM:
            return f"its heads are above {MAX_HEAD_DIM} channels"
        if _conv_state(layer).shape[2] > MAX_COLUMNS:
            return f"the convolution's state has more than {MAX_COLUMNS} columns"
        if any(state.dtype not in FLOATS for state in layer.kv_cache):
            return "its states are not in float32 or 16 bits"
        if layer.kv_cache[1].shape[1:] != self.cell(layer):
            return "its state is not [slots, heads, v's size, k's size]"
        return None

    def unprofitable(self, place: Place) -> str | None:
        _, v_dim, k_dim = self.cell(place.layer)
        problem = Problem(dtype=place.config.model_config.dtype, widths=(k_dim, v_dim))
        return card_of(place.device).loses("gated_recurrence", problem, against=Baseline.VLLM_LAYER)

    def declines(self, place: Place, requests: int, queries: int) -> str | None:
        return self.prefills if queries > 1 + place.config.num_speculative_tokens else None


class UnfusedMixers(Takeover):
    """Takes nothing. It names what stays inside a mixer's op, beside the takeovers in `known`."""

    def __init__(self, *known: MixerDecodes) -> None:
        self.known = known

    def serves(self, layer: Any) -> bool:
        return getattr(getattr(layer, "mamba_type", None), "name", None) not in (None, "LINEAR")

    def unsupported(self, place: Place) -> str:
        for takeover in self.known:
            if takeover.serves(place.layer):
                return takeover.prefills
        name = type(place.layer).__name__
        return f"{name} hides its convolution and state in an op of vLLM's, which has no takeover"

    def install(self, place: Place) -> Undo:
        return lambda: None
