"""Device functions that all kernels share, and the allowances for Triton's interpreter."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
ASSERTING = {"debug": True, "sanitize_overflow": False}
"""The launch options under which Triton keeps a kernel's own assertions, and adds none."""


def _keep_comparisons_boolean() -> None:
    """The interpreter broadcasts a scalar comparison as integers, which 3.9 refuses as a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def create_splat(builder: Any, block: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = TensorHandle(scalar.data, tl.int1)
        return splat(builder, block, scalar)

    InterpreterBuilder.create_splat = create_splat


if INTERPRETED.value:
    _keep_comparisons_boolean()


@triton.jit
def start_successor(PDL: tl.constexpr) -> None:
    """Let the next kernel in the stream start, up to its own `wait_for_inputs`."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Wait for all earlier kernels. Before this, read only constants and write nothing."""
    if PDL:
        gdc_wait()


@triton.jit
def publish(PDL: tl.constexpr) -> None:
    """End a kernel that has not called `start_successor`, so that its stores need no wait."""
    if PDL:
        tl.inline_asm_elementwise("fence.acq_rel.gpu; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def require_in_range(index: tl.tensor, size: tl.tensor, live: tl.tensor) -> None:
    """Fail as indexing does outside [-size, size). The launch needs `ASSERTING`'s options."""
    inside = ((index >= -size) & (index < size)) | ~live
    if INTERPRETED:  # It skips `device_assert`.
        assert tl.min(inside.to(tl.int32)) == 1, "index out of bounds"
    else:
        tl.device_assert(inside, "index out of bounds: a cache slot or a RoPE position")


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start moving the 128-byte lines at `pointers` into L2. NVIDIA only."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load as float32, with zeros where masked."""
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to `dtype`, to nearest even. FP8 saturates."""
    if dtype == tl.float8e4nv:
        x = tl.clamp(x, -448.0, 448.0, tl.PropagateNan.ALL)
    # The interpreter's own casts truncate to bfloat16 and misround to FP8.
    if INTERPRETED:
        bits = x.to(tl.uint32, bitcast=True)
        if dtype == tl.bfloat16:
            rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            x = tl.where(x == x, rounded, 0x7FC0).to(tl.uint16).to(dtype, bitcast=True)
        if dtype == tl.float8e4nv:
            size = bits & 0x7FFFFFFF
            normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - (120 << 3)
            subnormal = (tl.abs(x) + 16384.0).to(tl.uint32, bitcast=True) & 15
            code = tl.where(x == x, tl.where(size < (121 << 23), subnormal, normal), 0x7F)
            x = (code | ((bits >> 24) & 0x80)).to(tl.uint8).to(dtype, bitcast=True)
    return x.to(dtype)


@triton.jit
def exact_float(x: tl.tensor) -> tl.tensor:
    """Widen to float32. For 8-bit values, the way through 16 bits is the quick one."""
    if INTERPRETED:
        if x.dtype == tl.float8e4nv:  # Its own cast takes NaN for a number.
            x = tl.where(x.to(tl.int8, bitcast=True) & 127 == 127, float("nan"), x.to(tl.float32))
        if x.dtype == tl.bfloat16:  # And it misreads subnormals.
            x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.int8:
        x = x.to(tl.bfloat16)
    elif x.dtype == tl.float8e4nv:
        x = x.to(tl.float16)
    return x.to(tl.float32)


@triton.jit
def exact_as(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """An operand of `dot` in a `dtype` that holds all its values."""
    # Triton's own cast from FP8 to bfloat16 ends in the slow F2F instruction.
    if INTERPRETED or (x.dtype == tl.float8e4nv and dtype == tl.bfloat16):
        x = exact_float(x)
    return x if INTERPRETED else x.to(dtype)


@triton.jit
def order_of(x: tl.tensor) -> tl.tensor:
    """Integers that sort as the float32 values do, with one zero, and NaN at the top."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -size, size))


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 values in the pointers' dtype."""
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # It has no bfloat16 arithmetic.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision="ieee")


@triton.jit
def row_offsets(rows: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Where each of `rows` starts, for the `sizes` and `strides` that `rows.flatten` gives."""
    inner, outer = rows % sizes[1], rows // sizes[1]
    return (outer // sizes[0]) * strides[0] + (outer % sizes[0]) * strides[1] + inner * strides[2]
