"""Gluon's operations on explicit layouts, with plain twins for Triton's interpreter.

A layout says which thread holds a value, not what the value is. So a kernel that is written with
these is Gluon on a GPU, and the interpreter runs the same source with the layouts ignored.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fusion_kernels.runtime.device_functions import INTERPRETED, dot

jit = triton.jit if INTERPRETED.value else gluon.jit
constexpr_function = (lambda function: function) if INTERPRETED.value else gluon.constexpr_function
constant = (lambda value: value) if INTERPRETED.value else tl.constexpr
"""Marks a tuple inside a constant as one too, which Triton 3.6 needs to pass it on."""


@jit
def lanes(SIZE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    return tl.arange(0, SIZE) if INTERPRETED else gl.arange(0, SIZE, LAYOUT)


@jit
def axis(SIZE: tl.constexpr, AXIS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """The indices along one of three axes, with the other two of size 1."""
    if AXIS == 0:
        found = lanes(SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        found = lanes(SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        found = lanes(SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return found


@jit
def zeros(SHAPE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    return tl.zeros(SHAPE, tl.float32) if INTERPRETED else gl.zeros(SHAPE, tl.float32, LAYOUT)


@jit
def laid_out(x: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return x if INTERPRETED else gl.convert_layout(x, LAYOUT)


@jit
def mma(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """A product on tensor cores, of operands that are in registers."""
    return dot(a, b, accumulator) if INTERPRETED else mma_v2(a, b, accumulator)


@jit
def renamed(x: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """`laid_out`, which fails to compile unless every value stays in its thread."""
    return x if INTERPRETED else gl.convert_layout(x, LAYOUT, assert_trivial=True)
