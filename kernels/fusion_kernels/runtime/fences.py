"""Making sure that the kernels which Inductor launches early, under `triton.enable_pdl`, wait.

Such a kernel waits before its first access, unless the scheduler's previous node was generated too.
Then it trusts that node's kernel to have waited. Ours let their successors start at once, so that
trust must not be put in a kernel that runs on another device or stream, or has no programs.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

from torch._inductor import config
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from fusion_kernels.cards.card import card_of

FENCE = "torch.cuda._sleep(0)"
"""An ordinary launch, which starts only when all earlier kernels have ended."""


def write_fence(
    call: Any, writeline: Callable[[str], None], is_ours: Callable[[Any], bool]
) -> None:
    """After the call of one of our ops, unless whatever follows it is known to wait."""
    if not config.triton.enable_pdl or V.graph.cpp_wrapper or V.graph.fx_wrapper:
        return
    if card_of(_device_of(call)).has_pdl and not _successor_waits(call, is_ours):
        writeline(FENCE)


def _device_of(call: Any) -> Any:
    return call.inputs[0].get_device()


def _successor_waits(call: Any, is_ours: Callable[[Any], bool]) -> bool:
    scheduler = V.graph.scheduler
    ours, *later = itertools.dropwhile(lambda each: each.node is not call, scheduler.nodes)
    streams = getattr(scheduler, "node_to_stream", {})
    for each in later:
        is_beside = each.get_device() == _device_of(call) and streams.get(each) == streams.get(ours)
        parts = each.get_nodes()
        if all(isinstance(part, SchedulerNode) for part in parts):
            return is_beside and all(map(_has_programs, parts))
        if each.node is None or getattr(each.node, "get_subgraphs", list)():
            return False
        if is_ours(each.node):  # It gets a fence of its own if it needs one.
            return is_beside
    return False  # The next graph could start with anything.


def _has_programs(part: Any) -> bool:
    return V.graph.sizevars.statically_known_gt(math.prod(part.get_ranges()[0]), 0)
