"""A queue of tiles on their way into shared memory, for Gluon kernels, and its interpreter's twin.

Copies are committed in groups, which arrive in order. A masked value arrives as zero.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fusion_kernels.runtime.device_functions import INTERPRETED

new_queue: Any = gl.allocate_shared_memory


@gluon.jit
def enqueue(queue: gl.shared_memory_descriptor, slot: tl.tensor, pointers: tl.tensor, mask: tl.tensor) -> None:
    async_copy.async_copy_global_to_shared(
        queue.index(slot), pointers, mask, eviction_policy="evict_first"
    )


@gluon.jit
def commit(queue: gl.shared_memory_descriptor) -> None:
    async_copy.commit_group()


@gluon.jit
def await_all_but(queue: gl.shared_memory_descriptor, GROUPS: tl.constexpr) -> None:
    async_copy.wait_group(GROUPS)


@gluon.jit
def dequeue(queue: gl.shared_memory_descriptor, slot: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return queue.index(slot).load(LAYOUT)


class _Twin:
    """It fails on a read before the wait, and on a copy into a slot that has not been read."""

    def __init__(self, dtype: tl.dtype, shape: list[int], layout: Any) -> None:
        self.free = set(range(int(shape[0])))
        self.groups: list[dict[int, tl.tensor]] = [{}]
        self.arrived: dict[int, tl.tensor] = {}

    def enqueue(self, slot: Any, pointers: tl.tensor, mask: tl.tensor | None) -> None:
        self.free.remove(_number(slot))
        self.groups[-1][_number(slot)] = tl.load(pointers, mask, None if mask is None else 0.0)

    def commit(self) -> None:
        self.groups.append({})

    def await_all_but(self, groups: Any) -> None:
        while len(self.groups) - 1 > _number(groups):
            self.arrived |= self.groups.pop(0)

    def dequeue(self, slot: Any, layout: Any) -> tl.tensor:
        self.free.add(_number(slot))
        return self.arrived.pop(_number(slot))


def _number(value: Any) -> int:
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else value)


if INTERPRETED.value:
    new_queue, enqueue, commit = _Twin, _Twin.enqueue, _Twin.commit
    await_all_but, dequeue = _Twin.await_all_but, _Twin.dequeue
