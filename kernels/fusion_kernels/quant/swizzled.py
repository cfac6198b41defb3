"""MXFP4 as `triton_kernels` lays it out for Hopper, which is how vLLM keeps gpt-oss's experts.

Like the packings of `packings.py` it permutes the bits of an index. But four rows share a stored
one, and the bits of a value do not lie side by side.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.quant.packings import Bit

VALUES: tuple[Bit, ...] = (
    ("n", 8), ("k", 8), ("k", 1), ("k", 16), ("k", 32), ("k", 2), ("k", 4), ("n", 1), ("k", 64),
)  # fmt: skip
"""Within a stored row. Those rows count `n2`, `n4`, and then from `n16`."""
SCALES: tuple[Bit, ...] = (("n", 8), ("k", 32), ("n", 1), ("n", 2), ("n", 4), ("n", 128), ("k", 64))
"""The same, where the stored rows count `n16`, `n32`, `n64`, and then from `n256`."""
_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))
"""Where the bits of each of four values lie in 16, from the mantissa's to the sign."""


def plain_values(stored: Tensor) -> Tensor:
    """From `[N / 4, 2 * K]` bytes to `[N, K / 2]`, with the first of two values in the low bits."""
    halves = stored[:, ::2].int() | stored[:, 1::2].int() << 8
    values = halves.new_zeros(*halves.shape, 4)
    for index, places in enumerate(_BITS):
        for bit, place in enumerate(places):
            values[..., index] |= (halves >> place & 1) << bit
    # n16 and above, n2 and n4, k64 and above, n1, k2 and k4, k16 and k32, k1, k8, n8
    values = values.view(len(stored) // 4, 4, -1, 2, 4, 4, 2, 2, 2)
    pairs = values.permute(0, 8, 1, 3, 2, 5, 7, 4, 6).reshape(4 * len(stored), -1, 2)
    return (pairs[..., 0] | pairs[..., 1] << 4).to(stored.dtype)


def plain_scales(stored: Tensor) -> Tensor:
    """From `[N / 32, K]` to `[N, K / 32]`. Both may be padded."""
    # n256 and above, n16 to n64, k64 and above, n128, n1 to n4, k32, n8
    scales = stored.reshape(len(stored) // 8, 8, -1, 2, 8, 2, 2)
    return scales.permute(0, 3, 1, 6, 4, 2, 5).reshape(32 * len(stored), -1)


@triton.jit
def tiny_values(words: tl.tensor) -> tl.tensor:
    """Pairs of bfloat16 that are 2**-126 times the values. Two new axes are `n8` and `k8`."""
    MASK: tl.constexpr = 0x81C081C0
    words = words.to(tl.uint32, bitcast=True)
    last = (words << 1) & 0x80008000 | (words >> 3) & 0x01800180 | (words >> 7) & 0x00400040
    return tl.join(tl.join(words & MASK, (words << 3) & MASK), tl.join((words << 6) & MASK, last))
