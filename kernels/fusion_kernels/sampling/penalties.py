"""`fusion.repetition_penalties`: make the tokens that a request has seen less likely, in place."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.runtime.device_functions import load, start_successor, store, wait_for_inputs
from fusion_kernels.runtime.launch import Plan, cdiv
from fusion_kernels.runtime.op import (
    Empty,
    Op,
    register,
    require,
    require_float,
    require_vector,
    widen,
)

_BLOCK = 2048


@triton.jit
def penalties_kernel(
    logits: tl.tensor,
    prompt_mask: tl.tensor,
    output_mask: tl.tensor,
    penalties: tl.tensor,
    strides: tl.tuple,
    penalty_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`strides` holds those of the logits and of both masks. Only a penalised logit is touched."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = (tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    start_successor(PDL)
    wait_for_inputs(PDL)
    seen = tl.load(prompt_mask + row * strides[2] + column * strides[3], column < WIDTH, 0) != 0
    seen |= tl.load(output_mask + row * strides[4] + column * strides[5], column < WIDTH, 0) != 0
    penalty = tl.load(penalties + row * penalty_stride).to(tl.float32)
    if tl.max(seen.to(tl.int32)) > 0:
        place = logits + row * strides[0] + column * strides[1]
        x = load(place, seen)
        store(place, tl.where(x > 0, x / penalty, x * penalty), seen)


@register
@dataclass
class RepetitionPenalties(Op):
    """Where either mask is set, a positive logit is divided by its row's penalty, else times it."""

    schema = (
        "repetition_penalties(Tensor(a!) logits, Tensor prompt_mask, Tensor output_mask, "
        "Tensor penalties) -> ()"
    )

    logits: Tensor
    prompt_mask: Tensor
    output_mask: Tensor
    penalties: Tensor

    def check(self) -> None:
        shape = self.logits.shape
        require_float(logits=self.logits)
        require(len(shape) == 2, "logits must be [requests, vocabulary], not {}", shape)
        require_vector(shape[0], penalties=self.penalties)
        for name, mask in (("prompt_mask", self.prompt_mask), ("output_mask", self.output_mask)):
            fits = mask.dtype == torch.bool and mask.shape == shape
            require(fits, "{} must be bool {}, not {} {}", name, shape, mask.dtype, mask.shape)

    def outputs(self, empty: Empty) -> None:
        return None

    def reference(self) -> None:
        x, penalty = widen(self.logits), widen(self.penalties)[:, None]
        changed = torch.where(x > 0, x / penalty, x * penalty)
        self.logits.copy_(torch.where(self.prompt_mask | self.output_mask, changed, x))

    def launch(self, plan: Plan) -> None:
        rows, width = self.logits.shape
        plan.kernel(
            penalties_kernel,
            rows * cdiv(width, _BLOCK),
            logits=self.logits,
            prompt_mask=self.prompt_mask,
            output_mask=self.output_mask,
            penalties=self.penalties,
            strides=(*self.logits.stride(), *self.prompt_mask.stride(), *self.output_mask.stride()),
            penalty_stride=self.penalties.stride(0),
            WIDTH=width,
            BLOCK=_BLOCK,
        )
