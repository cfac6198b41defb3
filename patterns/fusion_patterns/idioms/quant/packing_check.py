"""Holding `quant_matmul` against another library's own op, on a random layer of one kind.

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
from fusion_kernels.quant.four_bit import FourBitFormat, Stored
from fusion_kernels.runtime.op import FP8

_TOKENS = 4
_TOLERANCE = 0.03
"""Of each result plus the typical one. They round each weight to 16 bits, and we do not."""


class Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Kind(NamedTuple):
    op: Any
    arguments: tuple[tuple[str, str | None, Any], ...]
    """The name and role of each, and its value or `Layout`."""
    views: tuple[tuple[str, str, Layout, int], ...]
    """Each tensor of `quant_matmul`, the role of the argument that it lies in, and its offset."""
    options: tuple[tuple[str, Any], ...]
    """Of `quant_matmul`."""
    device: torch.device


@functools.cache
def disagreement(kind: Kind) -> str | None:
    name = kind.op.name()
    try:
        with _disable_current_modes(), unset_fake_temporarily(), torch.no_grad():
            theirs, ours = (each.float() for each in _results(kind))
            ours = ours[:, : theirs.shape[1]]  # Without the rows that pad the weight.
            allowed = _TOLERANCE * (theirs.abs() + theirs.square().mean().sqrt())
            agrees = theirs.shape == ours.shape and bool(((ours - theirs).abs() < allowed).all())
    except Exception as error:
        first_line = str(error).partition("\n")[0][:120]
        return f"checking the packing against {name} raised {type(error).__name__}: {first_line}"
    return None if agrees else f"{name} gives other results on a random layer than our reading does"


def _results(kind: Kind) -> tuple[Tensor, Tensor]:
    generator = torch.Generator(kind.device).manual_seed(0)  # The global one must not move.
    given, found = dict[str, Any](), dict[str | None, Tensor]()
    for name, role, argument in kind.arguments:
        given[name] = _TOKENS if role == "tokens" else argument
        if isinstance(argument, Layout):
            given[name] = _blank(role, argument, kind.device)
            found |= {role: given[name]} if given[name].numel() else {}
    x = found["x"].normal_(generator=generator)
    ours: dict[str, Any] = {"biases": [], **dict(kind.options)}
    for role, source, (sizes, strides, dtype), offset in kind.views:
        view = found[source].view(dtype).as_strided(sizes, strides, offset)
        ours[role] = view if role == "x_order" else [view]
    call, k = QuantMatmul.bind(x, **ours), x.shape[1]
    randomise(call.stored[0], next(iter(call.biases), None), call.four_bit_format, k, generator)
    if "x_order" in found:
        found["x_order"].copy_(torch.randperm(k, generator=generator, device=kind.device))
    if "groups" in found:
        group = k // len(found["weight_scales"])
        found["groups"].copy_(torch.arange(k, device=kind.device) // group)
    for name, role, argument in kind.arguments:
        if role == "kernels":  # Another op makes them, for the device of x.
            given[name] = argument[0](x, **dict(argument[1:]))
    theirs = kind.op(**given)
    return found.get("out", theirs), QuantMatmul.overload(x, **ours)[0]


def _blank(role: str | None, layout: Layout, device: torch.device) -> Tensor:
    sizes, strides, dtype = layout
    if role in ("x", "out"):
        return torch.zeros(_TOKENS, sizes[1], dtype=dtype, device=device)
    out = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    (out.view(torch.uint8) if dtype.itemsize == 1 else out).zero_()  # Exponents have no zero.
    return out


def randomise(
    stored: Stored, bias: Tensor | None, form: FourBitFormat, k: int, generator: torch.Generator
) -> None:
    """Write values under which the products of `k` columns, the offsets and the bias all show."""
    size = 0.25 / math.sqrt(k)  # Of each step of a value.
    middles = {"scales": size, "offsets": -8 * size, "factor": size / 64 / form.factor_unit}
    for role, tensor in (*stored._asdict().items(), ("bias", bias)):
        if tensor is None:
            continue
        out = tensor.detach()
        if role in ("weight", "zeros"):
            limits = torch.iinfo(out.dtype)
            out.random_(limits.min, limits.max + 1, generator=generator)
        elif out.itemsize == 1:  # Around `size` for MXFP4, and around 64 for NVFP4.
            middle, spread = 127 + round(math.log2(size)), 2
            if out.dtype == FP8:
                middle, spread = 168 if form.scale_code == "e5m3" else 104, 12
            out.view(torch.uint8).random_(middle - spread, middle + spread, generator=generator)
        else:
            out.uniform_(0.25, 1.75, generator=generator).mul_(middles.get(role, 0.5))
