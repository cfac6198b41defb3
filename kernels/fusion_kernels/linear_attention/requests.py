"""What the ops with a state for each request share: which tokens and which slot a request has."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.attention.ragged import check_indices
from fusion_kernels.runtime.op import Op, require, require_float

OPTIONS = (
    "Tensor? slots=None, Tensor? query_starts=None, Tensor? lengths=None, Tensor? accepted=None, "
    "int first_slot=0, ScalarType? out_dtype=None, bool settled=False"
)
COUNTS = ["requests", "tokens", "slot_count", "first_slot", "depth"]
"""The arguments of a kernel that must not compile it again when they change."""


class Request(NamedTuple):
    """One that is no padding."""

    tokens: range
    slots: list[int]
    """Its row of the table, or its only slot."""
    position: int
    """Among the tokens of its last call, the one after which it goes on."""
    source: int
    """The slot that it starts from."""
    resumes: bool


@dataclass
class Stateful(Op):
    state: Tensor
    slots: Tensor | None
    query_starts: Tensor | None
    lengths: Tensor | None
    accepted: Tensor | None
    first_slot: int
    out_dtype: torch.dtype | None
    settled: bool
    """Whether the state, the indices and the weights may be read before the wait."""

    @property
    def requests(self) -> int:
        return (self.state if self.slots is None else self.slots).shape[0]

    def check_requests(self, tokens: int, takes_table: bool) -> None:
        slots = self.slots
        require_float(state=self.state, out_dtype=self.out_dtype)
        require(self.first_slot >= 0, "first_slot must not be negative, but is {}", self.first_slot)
        if slots is not None:
            is_table = takes_table and slots.dim() == 2 and slots.shape[1] > 0
            check_indices("slots", slots[:, 0] if is_table else slots)
        if self.query_starts is None:
            message = "without query_starts, {} requests need as many tokens, not {}"
            require(self.requests == tokens, message, self.requests, tokens)
        else:
            check_indices("query_starts", self.query_starts, self.requests + 1)
        for name, vector in (("lengths", self.lengths), ("accepted", self.accepted)):
            if vector is not None:
                check_indices(name, vector, self.requests)

    def is_slot(self, slot: int) -> bool:
        return self.first_slot <= slot < len(self.state)

    def real_requests(self, depth: int) -> Iterator[Request]:
        """For a reference. `depth` is the most tokens that can have been accepted."""
        count, starts = self.requests, self.query_starts
        slots = range(count) if self.slots is None else self.slots.tolist()
        bounds = itertools.pairwise(range(count + 1) if starts is None else starts.tolist())
        lengths = [math.inf] * count if self.lengths is None else self.lengths.tolist()
        accepted = [1] * count if self.accepted is None else self.accepted.tolist()
        for own, (start, end), length, kept in zip(slots, bounds, lengths, accepted, strict=True):
            if start < end and length > 0 and 1 <= kept <= depth:
                row, source = (own, own[kept - 1]) if isinstance(own, list) else ([own], own)
                if self.is_slot(source):
                    yield Request(range(start, end), row, kept - 1, source, length > end - start)

    def request_arguments(self, tokens: int, depth: int) -> tuple[int, dict[str, Any]]:
        """How many requests to launch programs for, and what `locate` takes."""
        names = ("slots", "query_starts", "lengths", "accepted")
        vectors = {name: getattr(self, name) for name in names}
        strides = [0 if x is None else x.stride(0) for x in vectors.values()]
        is_table = self.slots is not None and self.slots.dim() == 2
        launched = self.requests + (self.query_starts is not None) if tokens else 0
        return launched, {
            **vectors,
            "index_strides": (*strides, vectors["slots"].stride(1) if is_table else 0),
            "requests": self.requests,
            "tokens": tokens,
            "slot_count": len(self.state),
            "first_slot": self.first_slot,
            "depth": depth,
            "SETTLED": self.settled,
        }


@triton.jit
def locate(
    request: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    accepted: tl.tensor,
    strides: tl.tuple,
    requests: tl.tensor,
    tokens: tl.tensor,
    slot_count: tl.tensor,
    first_slot: tl.tensor,
    depth: tl.tensor,
) -> tl.tuple:
    """Its first token and their count; `position`, `source` and `resumes`; and if it is real.

    Tokens after the last request count as one more request, which is padding.
    """
    is_listed = request < requests
    start, count, position = request, tl.cast(1, tl.int32), tl.cast(0, tl.int64)
    if query_starts is not None:
        query_starts += request * strides[1]
        start = tl.minimum(tl.maximum(tl.load(query_starts), 0), tokens).to(tl.int64)
        end = tl.load(query_starts + strides[1], is_listed, tokens)
        count = (tl.minimum(end, tokens) - start).to(tl.int32)
    is_real = is_listed & (count > 0)
    if accepted is not None:
        position = tl.load(accepted + request * strides[3], is_listed, 0).to(tl.int64) - 1
        is_real &= (position >= 0) & (position < depth)
    source = request
    if slots is not None:
        slots += request * strides[0] + position * strides[4]
        source = tl.load(slots, is_real, -1).to(tl.int64)
    is_real &= (source >= first_slot) & (source < slot_count)
    resumes = is_real
    if lengths is not None:
        length = tl.load(lengths + request * strides[2], is_listed, 0)
        is_real, resumes = is_real & (length > 0), is_real & (length > count)
    return start, count, position, source, resumes, is_real
