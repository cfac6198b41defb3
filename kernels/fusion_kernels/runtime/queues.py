"""A queue of tiles on their way into shared memory, for Gluon kernels, and its interpreter's twin.

A program commits its copies in groups, which arrive in order. A masked value arrives as zero.
"""

from typing import Any, ClassVar

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fusion_kernels.runtime.device_functions import INTERPRETED, dot

new_queue: Any = gl.allocate_shared_memory
# Triton 3.6 has only the long name, and 3.9 refuses it.
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def enqueue(
    queue: gl.shared_memory_descriptor,
    slot: tl.tensor,
    pointers: tl.tensor,
    mask: tl.tensor = None,
    REUSED: tl.constexpr = False,
) -> None:
    EVICT: tl.constexpr = "" if REUSED else "evict_first"
    _copy(queue.index(slot), pointers, mask, eviction_policy=EVICT)


@gluon.jit
def commit() -> None:
    async_copy.commit_group()


@gluon.jit
def await_all_but(GROUPS: tl.constexpr) -> None:
    async_copy.wait_group(GROUPS)


@gluon.jit
def dequeue(queue: gl.shared_memory_descriptor, slot: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return queue.index(slot).load(LAYOUT)


@gluon.jit
def operand(queue: gl.shared_memory_descriptor, slot: tl.tensor) -> gl.shared_memory_descriptor:
    """A tile's transpose, left in place for `shared_mma`."""
    hopper.fence_async_shared()
    return queue.index(slot).permute((1, 0))


@gluon.jit
def shared_mma(a: tl.tensor, b: gl.shared_memory_descriptor, sums: tl.tensor) -> tl.tensor:
    """A product by a warp group of Hopper."""
    return hopper.warpgroup_mma(a, b, sums)


class _Twin:
    """It fails on a read before the wait, and on a copy into a slot that has not been read."""

    groups: ClassVar[list[list[tuple["_Twin", int, tl.tensor]]]] = []

    def __init__(self, dtype: tl.dtype, shape: list[int], layout: Any) -> None:
        self.free = set(range(int(shape[0])))
        self.arrived: dict[int, tl.tensor] = {}
        _Twin.groups = [[]]

    def enqueue(
        self, slot: Any, pointers: tl.tensor, mask: Any = None, reused: bool = False
    ) -> None:
        self.free.remove(_number(slot))
        tile = tl.load(pointers, mask, None if mask is None else 0.0)
        self.groups[-1].append((self, _number(slot), tile))

    @classmethod
    def commit(cls) -> None:
        cls.groups.append([])

    @classmethod
    def await_all_but(cls, groups: Any) -> None:
        while len(cls.groups) - 1 > _number(groups):
            for queue, slot, tile in cls.groups.pop(0):
                queue.arrived[slot] = tile

    def dequeue(self, slot: Any, layout: Any) -> tl.tensor:
        self.free.add(_number(slot))
        return self.arrived.pop(_number(slot))

    def operand(self, slot: Any) -> tl.tensor:
        return tl.trans(self.dequeue(slot, None))


def _number(value: Any) -> int:
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else value)


if INTERPRETED.value:
    new_queue, enqueue, commit = _Twin, _Twin.enqueue, _Twin.commit
    await_all_but, dequeue = _Twin.await_all_but, _Twin.dequeue
    operand, shared_mma = _Twin.operand, dot
