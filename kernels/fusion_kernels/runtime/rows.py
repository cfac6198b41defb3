"""Addressing the rows of strided tensors without copying them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

MAX_RANK = 4


@dataclass(frozen=True)
class RowConfig:
    """The launch settings of a kernel whose programs each take a block of rows."""

    block_rows: int
    block_width: int
    num_warps: int


def strides_of(tensor: Tensor | None, rank: int) -> tuple[int, ...]:
    """The strides with which `tensor` broadcasts to `rank` dimensions."""
    if tensor is None:
        return (0,) * rank
    own = [0 if n == 1 else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return (0,) * (rank - len(own)) + tuple(own)


def flatten(tensors: Sequence[Tensor]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """Describe the leading dimensions of equally shaped tensors for `row_offsets`.

    Returns the two inner sizes of three merged dimensions, and each tensor's three strides followed
    by its column stride. Rows at one even stride give sizes of 1, which Triton folds away.
    """
    sizes: list[int] = []
    strides: list[list[int]] = []
    for axis, size in enumerate(tensors[0].shape[:-1]):
        if size == 1:
            continue
        steps = [tensor.stride(axis) for tensor in tensors]
        if sizes and strides[-1] == [step * size for step in steps]:
            size *= sizes.pop()
            strides.pop()
        sizes.append(size)
        strides.append(steps)
    if not sizes:  # One row shares its kernel with the many-row case.
        sizes, strides = [1], [[0] * len(tensors)]
    while len(sizes) < MAX_RANK - 1:
        sizes.append(1)
        strides.append([0] * len(tensors))
    return tuple(sizes[1:]), [
        (*(steps[i] for steps in strides), tensor.stride(-1)) for i, tensor in enumerate(tensors)
    ]
