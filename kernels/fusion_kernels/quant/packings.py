"""Where each value of a 4-bit weight lies in memory, as data for references and kernels.

Every packing here only permutes the bits of an index. So it is a list of what each bit of a
value's place stands for, from the lowest: `n8` for 8 more rows, `k1` for one more column.
"""

import math
from typing import NamedTuple

from torch import Tensor

Bit = tuple[str, int]
Order = tuple[int, ...]
"""The same for a vector with one value for each row. Higher bits stay where they are."""


class Packing(NamedTuple):
    tile: tuple[Bit, ...]
    """The values of one tile."""
    word_bits: int = 3
    """So many of its first bits are those within a 32-bit word."""
    is_tiled: bool = True
    """Whether the tiles lie one after the other. Otherwise strides place them."""
    along_k: bool = False
    """Whether they follow each other along K and then along N, rather than the other way round."""
    group_scales: Order = ()
    byte_scales: Order = ()
    row_scales: Order = ()
    """Of scales that cover a whole row, and of biases."""
    zeros: Order = ()

    def size(self, axis: str) -> int:
        """A tile's rows for `n`, and its columns for `k`."""
        return 2 ** sum(name == axis for name, _ in self.tile)

    @property
    def words(self) -> int:
        """Of a tile."""
        return 2 ** (len(self.tile) - self.word_bits)

    def strides(self, n: int, k: int) -> tuple[int, int]:
        """In words, from a tile of an `[n, k]` weight to the next one along N and along K."""
        if self.along_k:
            return k // self.size("k") * self.words, self.words
        return self.words, n // self.size("n") * self.words

    def unpacked(self, weight: Tensor) -> Tensor:
        """The nibbles of `weight`, as `[N, K]`."""
        values = nibbles_of(weight)
        if not self.is_tiled:
            return values
        (n, k), bits = values.shape, self.tile[::-1]
        counts, each = (n // self.size("n"), k // self.size("k")), [2] * len(bits)
        if self.along_k:
            tiles = values.view(*counts, *each)
        else:
            tiles = values.view(*counts[::-1], *each).transpose(0, 1)
        rows, columns = (
            [2 + bits.index(bit) for bit in sorted(bits, reverse=True) if bit[0] == axis]
            for axis in "nk"
        )
        return tiles.permute(0, *rows, 1, *columns).reshape(n, k)


def _bits(names: str) -> tuple[Bit, ...]:
    return tuple((name[0], int(name[1:])) for name in names.split())


_MARLIN = Packing(
    _bits("k8 n8 k1 n16 n32 k2 k4 n1 n2 n4"),
    group_scales=(8, 16, 32, 1, 2, 4),
    byte_scales=(16, 8, 32, 1, 2, 4),
    row_scales=(1, 8, 16, 2, 4),
    zeros=(16, 32, 8, 1, 2, 4),
)
PACKINGS = {
    "rows": Packing(_bits("k1 k2 k4"), is_tiled=False),
    "machete": Packing(_bits("n8 k8 k1 k16 k32 k2 k4 n1 n2 n4")),
    "marlin": _MARLIN,
    "humming": _MARLIN._replace(byte_scales=_MARLIN.group_scales, zeros=_MARLIN.group_scales),
    "tinygemm": Packing(_bits("k8 k16 k1 k32 k64 k2 k4 n1 n2 n4"), along_k=True),
}
BYTES = Packing(_bits("k1 k2"), word_bits=2, is_tiled=False)
"""`rows`, for values that each have a byte to themselves."""


def nibbles_of(matrix: Tensor) -> Tensor:
    """Each integer of a row as its nibbles, the lowest first."""
    shifts = range(0, 8 * matrix.itemsize, 4)
    values = matrix.new_empty(*matrix.shape, len(shifts))
    for index, shift in enumerate(shifts):
        values[..., index] = (matrix >> shift) & 15
    return values.flatten(-2)


def in_row_order(stored: Tensor, order: Order) -> Tensor:
    """Undo `order` along the first axis."""
    bits, rest = order[::-1], stored.shape[1:]
    split = stored.reshape(-1, *[2] * len(bits), math.prod(rest))
    axes = [1 + bits.index(bit) for bit in sorted(bits, reverse=True)]
    return split.permute(0, *axes, -1).reshape(stored.shape)
