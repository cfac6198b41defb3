"""Launch settings for `four_bit_experts`, and how its tensors' words fill the operands of `mma`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusion_kernels.cards.card import Card
from fusion_kernels.linear.four_bit_config import Places
from fusion_kernels.moe.config import ExpertsSizes
from fusion_kernels.quant.packings import Bit

STEP = 64
"""The columns that a warp takes at a time."""
BLOCK_CHOICES = 8
"""The columns of `mma`'s result."""


@dataclass(frozen=True)
class Warps:
    block_n: int
    """The rows of each warp."""
    num_warps: int
    held: int = 2
    """Steps of weights in registers."""


@dataclass(frozen=True)
class FourBitExpertsConfig:
    up: Warps
    down: Warps
    is_sorted: bool
    """Whether choices of one expert share a program. Otherwise each goes alone."""


def four_bit_experts_config(sizes: ExpertsSizes, packing: str, card: Card) -> FourBitExpertsConfig:
    """As timed on an H100."""
    is_sorted = sizes.tokens > max(sizes.experts // (4 * sizes.top_k), 1)
    if card.is_interpreter:
        return FourBitExpertsConfig(Warps(64, 4), Warps(64, 2), is_sorted)
    if is_sorted:
        return FourBitExpertsConfig(Warps(64, 4, 1), _down(sizes.inner, 4), is_sorted)
    if packing == "swizzled":
        return FourBitExpertsConfig(Warps(32, 4, 1), Warps(32, 8, 3), is_sorted)
    return FourBitExpertsConfig(Warps(64, 8), _down(sizes.inner, 8), is_sorted)


def _down(k: int, warps: int) -> Warps:
    """Short rows are in registers whole by the time the first layer ends."""
    return Warps(64, 4, 3) if k <= 12 * STEP else Warps(64, warps * (1 + (k > 8192)))


class Storage(NamedTuple):
    """Where the values of one expert's tensor lie, by what each bit of their indices adds."""

    per_word: int
    places: Mapping[Bit, int]
    """A bit that is absent adds twice as much as the one below it. The lowest adds nothing."""

    @classmethod
    def of(cls, bits: int, first: Sequence[Bit], others: Mapping[Bit, int]) -> "Storage":
        """Values of so many `bits`, whose place starts with the bits `first`."""
        return cls(32 // bits, {**{bit: 2**i for i, bit in enumerate(first)}, **others})

    def place(self, bit: Bit) -> int:
        axis, size = bit
        return self.places.get(bit) or (2 * self.place((axis, size // 2)) if size > 1 else 0)


class Operand(NamedTuple):
    """The words that a thread loads in a step, and how their values make matrices for `mma`.

    The matrices are one for each group of columns that share a scale.
    """

    lanes: tuple[int, ...]
    own: tuple[int, ...]
    """What each bit of a thread's number, and of the number of its word, adds to an address."""
    run: int
    """So many words are one load. Their bits add nothing above."""
    rows: Places
    """Of a warp's first row."""
    expert_stride: int
    step_stride: int
    steps: int
    """So many steps read the same words, and the next ones `step_stride` further on."""
    copies: int
    """So many times each value is doubled."""
    split: tuple[int, ...]
    order: tuple[int, ...]
    """The shape with an axis for each bit, and those axes' order in `shape`."""
    shape: tuple[int, ...]
    """Warps, rows, columns, and an axis for each bit of a group's number."""


def operand(storage: Storage, axes: str, stride: int, group: int, warps: Warps) -> Operand:
    """`axes` are `nk`, `kt` or `nt`, for the weights' rows and columns and the tokens."""

    def bits(axis: str, end: int, start: int = 1) -> list[Bit]:
        return [(axis, 2**i) for i in range(start.bit_length() - 1, end.bit_length() - 1)]

    def words(bit: Bit) -> int:
        return storage.place(bit) // storage.per_word

    sizes = {"n": warps.block_n, "k": min(group, STEP), "t": BLOCK_CHOICES}
    rows, columns = (bits(axis, sizes[axis]) for axis in axes)
    groups = bits("k", STEP, group)
    # In `mma`, four threads share pairs of values along one axis, and eight lie along the other.
    paired, single = (rows, columns) if axes == "kt" else (columns, rows)
    lanes = [*paired[1:3], *single[:3]]
    others = sorted((bit for bit in rows + columns + groups if bit not in lanes), key=storage.place)
    copies = [bit for bit in others if not storage.place(bit)]
    within = [bit for bit in others if storage.place(bit) and not words(bit)]
    own = [bit for bit in others if words(bit)]
    run = sum(words(bit) == 2**index for index, bit in enumerate(own[:2]))
    held = [*lanes[::-1], *own[::-1], *within, *copies]
    steps = 1 if storage.place(("k", STEP)) else group // STEP
    first_rows = tuple(words(bit) * (bit[1] >= warps.block_n) for bit in bits("n", 256))
    return Operand(
        lanes=tuple(map(words, lanes)),
        own=(0,) * run + tuple(map(words, own[run:])),
        run=2**run,
        rows=Places(first_rows, words(("n", 256))),
        expert_stride=stride,
        step_stride=words(("k", STEP * steps)),
        steps=steps,
        copies=len(copies),
        split=(warps.num_warps, *[2] * len(held)),
        order=(0, *(1 + held.index(bit) for bit in (*rows[::-1], *columns[::-1], *groups))),
        shape=(warps.num_warps, *(sizes[axis] for axis in axes), *[2] * len(groups)),
    )


class Reading(NamedTuple):
    """`READING` in the kernel: all that it knows of a layer's format."""

    x: Operand
    weights: Operand
    scales: Operand
    zeros: Operand | None
    biases: Places
    weight_type: str
    """`uint4`, `float4_e2m1`, or `swizzled` for the latter with its bits apart."""
    zero: float
    """Unless there are `zeros`. With the `base` that unpacking adds."""
    scale_code: str
    factor_unit: float
