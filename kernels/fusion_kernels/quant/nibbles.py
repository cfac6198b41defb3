"""Device functions that turn 4-bit values into 16-bit floats by moving bits, two at a time."""

import triton
import triton.language as tl

from fusion_kernels.runtime.device_functions import INTERPRETED, exact_float
from fusion_kernels.runtime.layouts import constant


@triton.jit
def _and_xor(words: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """In both halves of each word, and in one instruction."""
    if INTERPRETED:
        words = (words & (MASK * 0x10001)) ^ (BITS * 0x10001)
    else:
        ASM: tl.constexpr = f"lop3.b32 $0, $1, {MASK * 0x10001}, {BITS * 0x10001}, 0x6a;"
        words = tl.inline_asm_elementwise(ASM, "=r,r", [words], tl.uint32, True, 1)
    return words


@triton.jit
def _four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(a, b), tl.join(c, d))


@triton.jit
def _halves(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    pairs = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(dtype, bitcast=True)
    return exact_float(pairs) if INTERPRETED else pairs


@triton.jit
def _integers(words: tl.tensor, SIGNED: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The nibbles plus their `unpacking_base`. Three new axes are the bits of a nibble's place.

    A nibble goes into the mantissa of a power of two, whose last place there is worth 1.
    """
    FLIP: tl.constexpr = 8 if SIGNED else 0
    if dtype == tl.bfloat16:
        words = _and_xor(_four(words, words >> 4, words >> 8, words >> 12), 0xF, 0x4300 + FLIP)
    else:
        words = _and_xor(_four(words << 4, words, words >> 4, words >> 8), 0xF0, 0x5400 + 16 * FLIP)
    return _halves(words, dtype)


@triton.jit
def _whole_bytes(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The signed bytes themselves, with two new axes. In bfloat16 each nibble goes by itself."""
    words = tl.join(words, words >> 8)
    if dtype == tl.bfloat16:
        high = _halves(_and_xor(words >> 4, 0xF, 0x4308), dtype)
        values = high * 16.0 - 2304.0 + _halves(_and_xor(words, 0xF, 0x4300), dtype)
    else:
        values = _halves(_and_xor(words, 0xFF, 0x6480), dtype) - 1152.0
    return values


@triton.jit
def _floats(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """E2M1 values, with the axes of `_integers`.

    The three low bits go where `dtype`'s exponent meets its mantissa. A multiplication then makes
    up for the difference between the two formats' exponent biases.
    """
    if dtype == tl.bfloat16:
        # One multiplication copies a nibble to both of its places.
        low, high, upper = 0x000F000F, 0x00F000F0, words >> 8
        words = _four(
            (words & low) * 0x1040, (words & high) * 0x104, (upper & low) * 0x1040,
            (upper & high) * 0x104,
        )  # fmt: skip
        words = _and_xor(words, 0x81C0, 0)
    else:
        signs = _four(words << 12, words << 8, words << 4, words)
        words = _and_xor(signs, 0x8000, 0) | ((signs >> 3) & 0x0E000E00)
    if INTERPRETED:
        values = _halves(words, dtype) * (2.0**126 if dtype == tl.bfloat16 else 2.0**14)
    else:
        KIND: tl.constexpr = "bf16x2" if dtype == tl.bfloat16 else "f16x2"
        BIAS: tl.constexpr = 0x7E807E80 if dtype == tl.bfloat16 else 0x74007400
        ASM: tl.constexpr = (
            f"{{ .reg .b32 b, z; mov.b32 b, {BIAS}; mov.b32 z, 0x80008000; "
            f"fma.rn.{KIND} $0, $1, b, z; }}"
        )
        values = _halves(tl.inline_asm_elementwise(ASM, "=r,r", [words], tl.uint32, True, 1), dtype)
    return values


@triton.jit
def unpacked(words: tl.tensor, TYPE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    words = words.to(tl.uint32, bitcast=True)
    if TYPE == "float4_e2m1":
        values = _floats(words, dtype)
    elif TYPE == "int8":
        values = _whole_bytes(words, dtype)
    elif TYPE == "float4_e0m3":  # 8 plus a magnitude, or 1 plus its complement, for all at once.
        signs = (words >> 3) & 0x11111111
        values = _integers((words ^ 0x88888888 ^ (signs * 7)) + signs, False, dtype)
    else:
        values = _integers(words, TYPE == "int4", dtype)
    return values


@triton.jit
def bit_sum(index: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """The sum of the steps whose bits are set."""
    total = index * 0
    for bit in tl.static_range(len(STEPS)):
        if STEPS[bit] != 0:
            total += index // (1 << bit) % 2 * STEPS[bit]
    return total


@triton.jit
def place_of(row: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    return bit_sum(row, constant(PLACES.steps)) + row // (1 << len(PLACES.steps)) * PLACES.stride


@triton.jit
def scale_values(stored: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """As float32. `CODE` is the format's `scale_code`."""
    if CODE == "e8m0":
        # 0 stands for a subnormal and 255 for NaN. Both have the mantissa's highest bit.
        bits = tl.maximum(stored.to(tl.int32) << 23, 0x400000)
        values = tl.where(stored == 255, 0x7FC00000, bits).to(tl.float32, bitcast=True)
    elif CODE == "e5m3":
        values = (stored.to(tl.uint16) << 7).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = exact_float(stored)
    return values
