"""Holding `quant_matmul` against vLLM's own op, on a random layer of one kind.

Any bits are a valid packed weight, so the check needs no packer and no real layer. It runs as a
graph is compiled, once in a process for each kind.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_kernels.runtime.op import FP8

_TOKENS = 4
_TOLERANCE = 0.03
"""Of each result plus the typical one. vLLM rounds each weight to 16 bits, and we do not."""


class Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Kind(NamedTuple):
    op: Any
    arguments: tuple[tuple[str, str | None, Any], ...]
    """The name and role of each, and its value or `Layout`."""
    options: tuple[tuple[str, Any], ...]
    """Of `quant_matmul`."""
    device: torch.device


@functools.cache
def disagreement(kind: Kind) -> str | None:
    name = kind.op.name()
    try:
        with _disable_current_modes(), unset_fake_temporarily(), torch.no_grad():
            theirs, ours = (each.float() for each in _results(kind))
            allowed = _TOLERANCE * (theirs.abs() + theirs.square().mean().sqrt())
            agrees = theirs.shape == ours.shape and bool(((ours - theirs).abs() < allowed).all())
    except Exception as error:
        first_line = str(error).partition("\n")[0][:120]
        return f"checking the packing against {name} raised {type(error).__name__}: {first_line}"
    return None if agrees else f"{name} gives other results on a random layer than our reading does"


def _results(kind: Kind) -> tuple[Tensor, Tensor]:
    layouts = {role: x for _, role, x in kind.arguments if isinstance(x, Layout)}
    generator = torch.Generator(kind.device).manual_seed(0)  # The global one must not move.
    given, drawn = dict[str, Any](), dict[Any, Tensor]()
    for name, role, argument in kind.arguments:
        given[name] = _TOKENS if role == "tokens" else argument
        if isinstance(argument, Layout):
            given[name] = _draw(role, argument, layouts, generator)
            drawn |= {role: given[name]} if given[name].numel() else {}
    theirs, words = kind.op(**given), drawn["weights"]
    words = words.as_strided((words.numel(),), (1,)).view(theirs.shape[1], -1)
    grids = ("weight_scales", "weight_zeros", "weight_offsets")
    lists = {role: [drawn[role].t()] for role in grids if role in drawn}
    lists |= {role: [drawn[role]] for role in ("biases", "weight_factors") if role in drawn}
    options = {"biases": [], "x_order": drawn.get("x_order"), **lists, **dict(kind.options)}
    return theirs, QuantMatmul.overload(drawn["x"], [words], **options)[0]


def _draw(
    role: str | None, layout: Layout, layouts: dict[Any, Layout], generator: torch.Generator
) -> Tensor:
    """Values under which the products, the offsets and the bias all show in the result."""
    (sizes, strides, dtype), device = layout, generator.device
    x, k = layouts["x"], layouts["x"].sizes[1]
    size = 0.25 / math.sqrt(k)
    if role == "x":
        return torch.randn(_TOKENS, k, generator=generator, device=device, dtype=dtype)
    out = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    if role == "workspace" or not out.numel():
        return out.zero_()
    if role == "x_order":
        return out.copy_(torch.randperm(k, generator=generator, device=device))
    if role == "groups":
        group = k // layouts["weight_scales"].sizes[0]
        return out.copy_(torch.arange(k, device=device) // group)
    if dtype == torch.int32:
        return out.random_(-(2**31), 2**31, generator=generator)
    if dtype.itemsize == 1:  # Around 64 for NVFP4, and around `size` for MXFP4.
        middle, spread = (168, 12) if dtype == FP8 else (127 + round(math.log2(size)), 2)
        out.view(torch.uint8).random_(middle - spread, middle + spread, generator=generator)
        return out
    bias = 2.0 ** (14 if x.dtype == torch.float16 else 126)
    scale = {"weight_offsets": -8 * size, "weight_factors": size * bias / 64, "biases": 1.0}
    return out.uniform_(0.5, 1.5, generator=generator).mul_(scale.get(role or "", size))
