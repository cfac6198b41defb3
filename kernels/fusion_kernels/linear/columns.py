"""x as the second operand of `mma`, for the kernels whose warps share K.

That operand has at least 8 columns. Where there are fewer tokens, each gets `SPREAD` columns that
hold its values for as many steps along K: a round. One load and one norm then serve the whole
round, and of each step's product only that step's columns count.
"""

import triton.language as tl

from fusion_kernels.norm.norm import norm_gain
from fusion_kernels.runtime.device_functions import narrow
from fusion_kernels.runtime.layouts import axis, jit, laid_out


@jit
def column_roles(
    first: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    SPREAD: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Each column's token and step. Tokens past the end repeat the last, so x needs no mask."""
    column = axis(COLUMNS, 2, LAYOUT)
    return tl.minimum(first + column // SPREAD, tokens - 1).to(tl.int64), column % SPREAD


@jit
def load_inputs(
    x: tl.tensor,
    x_residual: tl.tensor,
    gain: tl.tensor,
    strides: tl.tuple,
    k: tl.tensor,
    K: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tuple:
    """Columns `k` of the three, not yet widened. An absent one repeats the first."""
    mask, fill, k = None if EVEN else k < K, None if EVEN else 0.0, k.to(tl.int64)
    values = tl.load(x + k * strides[0], mask, fill)
    added = values if x_residual is None else tl.load(x_residual + k * strides[1], mask, fill)
    gains = values if gain is None else tl.load(gain + k * strides[2], mask, fill)
    return values, added, gains


@jit
def normed(
    inputs: tl.tuple,
    squares: tl.tensor,
    NORM: tl.constexpr,
    PRESENT: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tuple:
    """The operand, but for the norm's scale, and `squares` with its own added.

    `PRESENT` says whether there are an `x_residual` and a gain.
    """
    values = inputs[0]
    if NORM is not None:
        values = values.to(tl.float32)
        if PRESENT[0]:
            values += inputs[1].to(tl.float32)
        squares += tl.sum(values * values, 1)
        if PRESENT[1]:
            values *= norm_gain(inputs[2], NORM)
        values = narrow(values, dtype)
    return values, squares


@jit
def token_sums(tile: tl.tensor, SPREAD: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """From [warps, rows, columns] to [rows, tokens]."""
    if SPREAD > 1:
        SHAPE: tl.constexpr = (tile.shape[0], tile.shape[1], tile.shape[2] // SPREAD, SPREAD)
        tile = tl.sum(tl.reshape(tile, SHAPE), 3)
    return laid_out(tl.sum(tile, 0), LAYOUT)
