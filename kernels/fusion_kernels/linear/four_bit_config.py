"""Launch settings for 4-bit weights, and how a packing's words fill the operands of `mma`."""

from dataclasses import dataclass
from typing import NamedTuple

from fusion_kernels.linear.config import LinearSizes
from fusion_kernels.quant.four_bit import FourBitFormat
from fusion_kernels.quant.packings import Bit, Order, Packing
from fusion_kernels.runtime.launch import cdiv

TILE = 64, 128
"""The rows and columns that `four_bit_gemm_kernel` takes in a step."""


@dataclass(frozen=True)
class FourBitConfig:
    """For `four_bit_kernel`, which keeps its weights in registers."""

    block_n: int
    """16, 32 or 64 rows, which share what a program has read of x."""
    num_warps: int
    held: int
    """Rounds of weights in flight."""
    inline_norm: bool = False
    """Whether each program norms x for itself. Otherwise a kernel before it does."""
    spread: int = 1
    """The steps of a round, as in `columns.py`."""


def four_bit_config(sizes: LinearSizes, tokens: int, stored: FourBitFormat) -> FourBitConfig:
    """From timing chains of layers on an H100. A thread holds at most 64 words."""
    if tokens > 4:
        return FourBitConfig(32, 4, 1) if sizes.gated else FourBitConfig(32, 8, 2)
    if tokens > 1:
        return FourBitConfig(32, 8, 1, spread=2)
    block_k = step_columns(stored)
    # Under 32 rows, a thread would use only 4 of each 16 bytes of Marlin's.
    rows, warps = (32, 8) if stored.packing.size("n") > 16 or block_k < 64 else (16, 4)
    words = rows * block_k // 32 >> stored.packing.word_bits
    spread = (32 if sizes.gated or warps == 8 else 64) // words
    return FourBitConfig(rows, warps, 1, True, min(spread, 8))


def fewest_for_tiles(stored: FourBitFormat) -> int:
    """From so many tokens, `four_bit_gemm_kernel` is the faster one."""
    return 2 if stored.packing.size("n") > 16 else 9


def tile_splits(sizes: LinearSizes, sms: int) -> int:
    """The programs that share K. An SM holds four of them, or two above 32 tokens."""
    programs = sms * (4 if sizes.tokens <= 32 else 2)
    return max(min(programs // cdiv(sizes.n, TILE[0]), sizes.k // (2 * TILE[1]), 8), 1)


def step_columns(stored: FourBitFormat) -> int:
    """The columns that a warp takes at a time: one group, unless its words hold more than that."""
    narrowest = stored.packing.size("k") if stored.packing.is_tiled else 32
    widest = 16 << stored.packing.word_bits  # One load of each of four threads.
    return max(min(stored.block.columns or widest, widest), narrowest)


class Places(NamedTuple):
    """Where a row starts: each low bit of its index adds its step, and the rest counts strides."""

    steps: tuple[int, ...]
    stride: int

    @classmethod
    def of(cls, order: Order, stride: int) -> "Places":
        steps = (stride << order.index(bit) for bit in sorted(order))
        return cls(tuple(steps), stride << len(order))


class Fragments(NamedTuple):
    """A warp's words of one step. Thread `t` holds words `t * words` to `(t + 1) * words`.

    `mma` fixes which thread holds which row, and that a row's columns lie in four threads. Which
    columns those are is free if x follows. So each thread takes words that lie side by side.
    """

    words: int
    run: int
    """So many of a thread's words are one load."""
    rows: tuple[int, ...]
    """What each bit of a word's number adds to its row. The bits of a run add nothing."""
    columns: tuple[int, ...]
    places: tuple[int, ...]
    """And what it adds to its address by its column."""
    row_places: Places
    step_stride: int
    """In words, from one warp's columns to the next one's."""
    split: tuple[int, ...]
    order: tuple[int, ...]
    """The shape with an axis for each bit of the nibbles' numbers, and the axes' order in `mma`."""
    x_run: int
    x_split: tuple[int, ...]
    x_order: tuple[int, ...]
    """The same for x, of which a thread holds `x_run` adjacent columns."""


def fragments(
    packing: Packing, strides: tuple[int, ...], k: int, block: tuple[int, int, int, int]
) -> Fragments:
    """`strides` lead to the next tile along N and K. `block` is warps, rows, columns and tokens."""
    warps, block_n, block_k, block_tokens = block

    def place(bit: Bit) -> int:
        if bit in packing.tile:
            return 2 ** packing.tile.index(bit) >> packing.word_bits
        return bit[1] // packing.size(bit[0]) * strides["nk".index(bit[0])]

    rows, columns = _bits("n", block_n), _bits("k", block_k)
    x_run = 2 if packing.is_tiled else block_k // 4
    nibble, lane = packing.tile[: packing.word_bits], [("k", x_run), ("k", 2 * x_run), *rows[:3]]
    own = sorted((bit for bit in columns + rows if bit not in (*nibble, *lane)), key=place)
    run = 0
    while run < min(len(own), 2) and place(own[run]) == 2**run:
        if not packing.is_tiled and (own[run][0] == "n" or k % (2 * own[run][1])):
            break  # The load could cross the weight's edge.
        run += 1
    beyond = [("", 0)] * run + own[run:] + lane
    # The two halves of a register are values 16 bits apart.
    in_mma = [nibble[-1], *lane[:2], *(bit for bit in columns if bit not in (nibble[-1], *lane))]
    axes = [*(own + lane)[::-1], *nibble]
    low_rows = _bits("n", packing.size("n"))
    return Fragments(
        words=2 ** len(own),
        run=2**run,
        rows=tuple(size * (axis == "n") for axis, size in beyond),
        columns=tuple(size * (axis == "k") for axis, size in beyond),
        places=tuple(place(bit) if bit[0] == "k" else 0 for bit in beyond),
        row_places=Places(
            tuple(place(bit) * (bit not in own[:run]) for bit in low_rows), strides[0]
        ),
        step_stride=place(("k", block_k)),
        split=(warps, *[2] * len(axes)),
        order=(0, *(1 + axes.index(bit) for bit in (in_mma + rows)[::-1])),
        x_run=x_run,
        x_split=(warps, *[2] * len(columns), block_tokens),
        x_order=(0, *(len(columns) - columns.index(bit) for bit in in_mma[::-1]), len(columns) + 1),
    )


class Tiles(NamedTuple):
    """A block of a tiled weight, in the order of memory, and how it fills a warp group's operand.

    The operand's rows are in the order that lets a warp read adjacent words.
    """

    columns: int
    stride: int
    """In words, from a tile to the next one along K."""
    holders: tuple[tuple[int, ...], ...]
    """What each bit of a register's, a thread's and a warp's number adds to a word's."""
    split: tuple[int, ...]
    order: tuple[int, ...]
    """As in `Fragments`."""
    rows: tuple[int, ...]
    """What each bit of the operand's row adds to the weight's."""
    row_split: tuple[int, ...]
    row_order: tuple[int, ...]
    """The sums' shape with an axis for each of those bits, and the order that undoes them."""


def tiles(packing: Packing, stride: int, block_tokens: int) -> Tiles:
    rows, columns = _bits("n", TILE[0]), _bits("k", TILE[1])
    nibble = packing.tile[: packing.word_bits]
    word = [*packing.tile[packing.word_bits :]]
    word += [bit for bit in rows + columns if bit not in packing.tile]
    apart = [bit for bit in word if bit in rows and bit != ("n", 8)]
    thread, warp = [("k", 2), ("k", 4), *apart[:3]], apart[3:]
    holders = [bit for bit in word if bit not in thread + warp], thread, warp
    axes, in_mma = [*word[::-1], *nibble], [*apart[:3], ("n", 8), *warp]
    return Tiles(
        columns=packing.size("k"),
        stride=stride,
        holders=tuple(tuple(2 ** word.index(bit) for bit in bits) for bits in holders),
        split=(2,) * len(axes),
        order=tuple(axes.index(bit) for bit in (columns + in_mma)[::-1]),
        rows=tuple(size for _, size in in_mma),
        row_split=(*[2] * len(rows), block_tokens),
        row_order=(*(in_mma[::-1].index(bit) for bit in rows[::-1]), len(rows)),
    )


def _bits(axis: str, size: int) -> list[Bit]:
    return [(axis, 2**index) for index in range(size.bit_length() - 1)]


class Grid(NamedTuple):
    """Where the values lie that a weight has one of for each row and group."""

    rows: Places
    group_stride: int


class Meaning(NamedTuple):
    """`FORMAT` in the kernel: what it needs of a `FourBitFormat`."""

    weight_type: str
    zero: float
    """With the `unpacking_base`."""
    group: int
    scale_code: str
    factor_unit: float
    scales: Grid
    shifts: Grid | None
    """Of the zero points, or the offsets."""
    has_offsets: bool
    zero_nibbles: Places | None
    """For packed zero points, the bit of its word at which a row's starts."""
    biases: Places
