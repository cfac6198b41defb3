"""`fusion.paged_attention` and `fusion.varlen_attention`: requests of any lengths in one call."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.attention.base import UNLIMITED, AttentionOp
from fusion_kernels.attention.config import AttentionConfig, AttentionSizes, attention_config
from fusion_kernels.attention.equal_ranges import equal_ranges_kernel
from fusion_kernels.cards.problem import DECODE_ROWS
from fusion_kernels.quant.ops import Quantize
from fusion_kernels.quant.quantiser import Scheme
from fusion_kernels.runtime.kv_cache import INDEX_DTYPES, check_scale
from fusion_kernels.runtime.launch import Plan, cdiv
from fusion_kernels.runtime.op import FLOATS, FP8, Empty, register, require, require_float, widen
from fusion_kernels.runtime.rows import strides_of

_OPTIONS = (
    "float? scale=None, bool causal={}, int? window=None, float? softcap=None, "
    "Tensor? alibi_slopes=None, Tensor? sinks=None, int? max_query_len=None, bool return_lse=False"
)
_PAGED = (
    "Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor query_starts, Tensor key_lengths, "
    f"{_OPTIONS.format(True)}, Tensor? q_scale=None, Tensor? k_scale=None, Tensor? v_scale=None, "
    "bool settled_tables=False"
)
_REQUEST_BLOCKS = (32, 128, 512, 2048, 8192, 32768)
MAX_REQUESTS = _REQUEST_BLOCKS[-1] - 1


def _request_block(requests: int) -> int:
    return next(n for n in _REQUEST_BLOCKS if n > requests)


def decode_variant(config: AttentionConfig, requests: int, kv_heads: int) -> Hashable:
    """Of one layer's paged decodes, those that agree in this run the same compiled kernels."""
    return config, _request_block(requests), config.programs // kv_heads < requests


def check_indices(name: str, x: Tensor, entries: int | None = None) -> None:
    require(x.dtype in INDEX_DTYPES, "{} must be int32 or int64, not {}", name, x.dtype)
    require(x.dim() == 1, "{} must have one dimension, not shape {}", name, x.shape)
    if entries is not None:
        require(x.shape[0] == entries, "{} needs {} entries, not {}", name, entries, x.shape[0])


def check_table(table: Tensor, requests: int) -> None:
    fits = table.dim() == 2 and table.shape[0] >= requests and table.dtype in INDEX_DTYPES
    message = "block_table must be int32 or int64 with a row for each of {} requests, not {} {}"
    require(fits, message, requests, table.dtype, table.shape)


def contiguous_rows(plan: Plan, x: Tensor) -> Tensor:
    return x if x.shape[-1] <= 1 or x.stride(-1) == 1 else plan.call(Tensor.contiguous, x)


@dataclass
class _Ragged(AttentionOp):
    """q is [tokens, heads, head_dim]. A request's queries are its last positions."""

    query_starts: Tensor
    window: int | None
    alibi_slopes: Tensor | None
    max_query_len: int | None
    return_lse: bool

    @property
    @abstractmethod
    def kv_shape(self) -> tuple[int, int]:
        """The number of heads of values, and their size."""

    @abstractmethod
    def keys_of(self, request: int) -> tuple[Tensor, Tensor]:
        """A request's keys and values, as [heads, keys, channels]."""

    @abstractmethod
    def key_arguments(self, plan: Plan) -> dict[str, Any]:
        """What tells the kernel where the keys are."""

    @property
    def dtype(self) -> torch.dtype:
        return self.q.dtype

    @property
    def requests(self) -> int:
        return len(self.query_starts) - 1

    def queries(self) -> Tensor:
        return self.q

    def check(self) -> None:
        require(self.q.dim() == 3, "q must be [tokens, heads, head_dim], not {}", self.q.shape)
        check_indices("query_starts", self.query_starts)
        require(self.query_starts.shape[0] > 0, "query_starts needs one entry more than requests")
        message = "it takes at most {} requests"
        require(self.query_starts.shape[0] <= MAX_REQUESTS + 1, message, MAX_REQUESTS)
        for name, size in (("window", self.window), ("max_query_len", self.max_query_len)):
            require(size is None or size > 0, "{} must be positive, not {}", name, size)
        self.check_per_head(alibi_slopes=self.alibi_slopes)

    def outputs(self, empty: Empty) -> Any:
        return empty((*self.q.shape[:2], self.kv_shape[1]), self.dtype), self.new_lse(empty)

    def new_lse(self, empty: Empty) -> Tensor:
        return empty(self.q.shape[:2] if self.return_lse else (0,), torch.float32)

    def reference(self) -> Any:
        q, starts = widen(self.queries()), self.query_starts.tolist()
        out = q.new_zeros(*q.shape[:2], self.kv_shape[1])
        lse = q.new_full(q.shape[:2], -math.inf)
        for request, (start, end) in enumerate(itertools.pairwise(starts)):
            k, v = self.keys_of(request)
            position = torch.arange(start - end, 0, device=q.device) + k.shape[1]
            distance = position[:, None] - torch.arange(k.shape[1], device=q.device)
            hidden = (distance.abs() >= (self.window or UNLIMITED)) | ((distance < 0) & self.causal)
            slopes = self.alibi_slopes
            bias = None if slopes is None else -widen(slopes)[:, None, None] * distance.abs()
            results = self.attend(q[start:end].transpose(0, 1), k, v, hidden, bias)
            out[start:end], lse[start:end] = (x.transpose(0, 1) for x in results)
        return out.to(self.dtype), lse if self.return_lse else lse.new_empty(0)

    def launch(self, plan: Plan, config: AttentionConfig | None = None) -> Any:
        out, lse = self.outputs(plan.empty)
        self.launch_into(plan, config, out, lse)
        return out, lse

    def launch_into(
        self, plan: Plan, config: AttentionConfig | None, out: Tensor, lse: Tensor, **epilogue: Any
    ) -> None:
        """Prefills and decodes want different tiles, so each kind may get a launch of its own."""
        (tokens, heads, head_dim), (kv_heads, v_dim) = self.q.shape, self.kv_shape
        if tokens == 0:
            return
        group, requests = heads // kv_heads, self.requests
        behind = min(self.window or UNLIMITED, UNLIMITED) - 1
        starts = self.query_starts
        arguments: dict[str, Any] = self.key_arguments(plan) | {
            **epilogue,
            "out": out,
            "lse": lse if self.return_lse else None,
            "query_starts": None if starts is None else contiguous_rows(plan, starts),
            "slopes": self.alibi_slopes,
            "requests": requests,
            "behind": behind,
            "ahead": 0 if self.causal else behind,
            "KV_HEADS": kv_heads,
            "BLOCK_REQUESTS": _request_block(requests),
        }
        longest = group * min(self.max_query_len or tokens, tokens)
        kinds, width, paged = [(longest, 0, UNLIMITED)], max(head_dim, v_dim), "PAGE" in arguments
        if longest > DECODE_ROWS and requests > 1 and paged and config is None:
            kinds = [(longest, DECODE_ROWS, UNLIMITED), (min(group, DECODE_ROWS), 0, DECODE_ROWS)]
        for rows, above, up_to in kinds:
            is_plain = paged and arguments["k"].itemsize > 1
            sizes = AttentionSizes(rows, requests * kv_heads, width, self.q.itemsize, 0, is_plain)
            chosen = config or attention_config(sizes, plan.card)
            block = chosen.block_rows
            # Each request, and the padding after them, may end in a tile that is not full.
            members = min(requests + 1, tokens * group // (above + 1))
            tiles = (tokens * group + members * (block - 1)) // block
            tiles = min(tiles, tokens * cdiv(group, block), members * cdiv(up_to, block))
            slots = chosen.programs // kv_heads
            steps = tiles * (cdiv(arguments["capacity"], chosen.block_keys) + 1)
            if chosen.equal_ranges and paged and slots and steps < UNLIMITED:
                self.launch_kernel(
                    plan, chosen, slots, slots, equal_ranges_kernel, **arguments, slots=slots,
                    rows_above=above, rows_up_to=up_to,
                )  # fmt: skip
                continue
            if slots < 2 or (rows > DECODE_ROWS and 2 * tokens * group > slots * block):
                slots = 0
            even_waves = 0 < slots < min(tiles, requests)
            shared = slots * (2 if even_waves else 1)
            items = min(tiles + shared, tiles * chosen.max_splits)
            self.launch_kernel(
                plan, chosen, items, min(shared, items), **arguments, slots=slots,
                rows_above=above, rows_up_to=up_to, EVEN_WAVES=even_waves,
            )  # fmt: skip


@register
@dataclass
class VarlenAttention(_Ragged):
    """Returns the output and the log-sum-exp. `docs/ops.md` describes the arguments."""

    schema = (
        "varlen_attention(Tensor q, Tensor k, Tensor v, Tensor query_starts, Tensor key_starts, "
        f"{_OPTIONS.format(False)}) -> (Tensor, Tensor)"
    )

    k: Tensor
    v: Tensor
    key_starts: Tensor

    @property
    def kv_shape(self) -> tuple[int, int]:
        return self.v.shape[1], self.v.shape[2]

    def check(self) -> None:
        super().check()
        q, k, v = self.q, self.k, self.v
        require_float(q=q)
        for name, x in (("k", k), ("v", v)):
            require(x.dim() == 3, "{} must be [keys, heads, head_dim], not {}", name, x.shape)
            require(x.dtype == q.dtype, "q is {} but {} is {}", q.dtype, name, x.dtype)
        require(k.shape[:2] == v.shape[:2], "k is {} but v is {}", k.shape, v.shape)
        self.check_heads(k.shape[1], k.shape[2], v.shape[2])
        check_indices("key_starts", self.key_starts, self.query_starts.shape[0])

    def keys_of(self, request: int) -> tuple[Tensor, Tensor]:
        start, end = self.key_starts[request : request + 2].tolist()
        return self.k[start:end].transpose(0, 1), self.v[start:end].transpose(0, 1)

    def key_arguments(self, plan: Plan) -> dict[str, Any]:
        return {
            "k": self.k,
            "v": self.v,
            "key_starts": contiguous_rows(plan, self.key_starts),
            "k_strides": strides_of(self.k.transpose(0, 1), 4),
            "v_strides": strides_of(self.v.transpose(0, 1), 4),
            "capacity": self.k.shape[0],
        }


@dataclass
class _Paged(_Ragged):
    k_cache: Tensor
    v_cache: Tensor
    block_table: Tensor
    key_lengths: Tensor
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    settled_tables: bool

    @property
    def kv_shape(self) -> tuple[int, int]:
        return self.v_cache.shape[1], self.v_cache.shape[3]

    @property
    def requests(self) -> int:
        return len(self.key_lengths)

    def check(self) -> None:
        super().check()
        q, k, v = self.q, self.k_cache, self.v_cache
        require(q.dtype in (*FLOATS, FP8), "q cannot be {}", q.dtype)
        for name, x in (("k_cache", k), ("v_cache", v)):
            message = "{} must be [blocks, heads, slots, head_dim], not {}"
            require(x.dim() == 4 and x.shape[0] > 0 and x.shape[2] > 0, message, name, x.shape)
            message = "{} must be FP8 or q's {}, not {}"
            require(x.dtype in (q.dtype, FP8), message, name, q.dtype, x.dtype)
        require(k.shape[:3] == v.shape[:3], "k_cache is {} but v_cache is {}", k.shape, v.shape)
        self.check_heads(k.shape[1], k.shape[3], v.shape[3])
        requests = self.query_starts.shape[0] - 1
        check_indices("key_lengths", self.key_lengths, requests)
        check_table(self.block_table, requests)
        for name, scale in zip("qkv", (self.q_scale, self.k_scale, self.v_scale), strict=True):
            check_scale(name, scale, k.shape[1])
        require_float(**{"the output": self.dtype})

    def queries(self) -> Tensor:
        if self.q_scale is None:
            return self.q
        scale = self.q_scale.reshape(-1)
        return widen(self.q) * scale.repeat_interleave(self.q.shape[1] // len(scale))[:, None]

    def keys_of(self, request: int) -> tuple[Tensor, Tensor]:
        page, length = self.k_cache.shape[2], int(self.key_lengths[request])
        blocks = self.block_table[request, : cdiv(length, page)]

        def gather(cache: Tensor, scale: Tensor | None) -> Tensor:
            x = widen(cache[blocks]).transpose(0, 1).flatten(1, 2)[:, :length]
            return x if scale is None else x * scale.reshape(-1, 1, 1)

        return gather(self.k_cache, self.k_scale), gather(self.v_cache, self.v_scale)

    def key_arguments(self, plan: Plan) -> dict[str, Any]:
        tables = (self.block_table, self.key_lengths, self.query_starts)
        table, page = contiguous_rows(plan, self.block_table), self.k_cache.shape[2]
        return {
            "k": self.k_cache,
            "v": self.v_cache,
            "block_table": table,
            "key_lengths": contiguous_rows(plan, self.key_lengths),
            "q_scale": self.q_scale,
            "k_scale": self.k_scale,
            "v_scale": self.v_scale,
            "k_strides": strides_of(self.k_cache, 4),
            "v_strides": strides_of(self.v_cache, 4),
            "capacity": min(table.shape[1] * page, UNLIMITED),
            "last_block": self.k_cache.shape[0] - 1,
            "table_stride": table.stride(0),
            "PAGE": page,
            "EARLY": self.settled_tables and all(x is None or x.stride(-1) == 1 for x in tables),
        }


@register
@dataclass
class PagedAttention(_Paged):
    """Returns the output and the log-sum-exp. `docs/ops.md` describes the arguments."""

    schema = f"paged_attention(Tensor q, {_PAGED}, ScalarType? out_dtype=None) -> (Tensor, Tensor)"

    out_dtype: torch.dtype | None

    @property
    def dtype(self) -> torch.dtype:
        return self.out_dtype or self.q.dtype


@register
@dataclass
class PagedAttentionInto(_Paged):
    """`paged_attention` for a host that owns the output's memory. Returns the log-sum-exp."""

    schema = (
        f"paged_attention_into(Tensor(a!) out, Tensor q, {_PAGED}, Tensor? out_scale=None) "
        "-> Tensor"
    )

    out: Tensor
    out_scale: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        return self.out.dtype if self.out_scale is None else torch.float32

    @property
    def quantiser(self) -> Scheme:
        return Quantize.bind(self.out, static_scale=self.out_scale)

    def check(self) -> None:
        super().check()
        shape = torch.Size((*self.q.shape[:2], self.kv_shape[1]))
        require(self.out.shape == shape, "out must be {}, not {}", shape, self.out.shape)
        if self.out_scale is not None:
            self.quantiser.check_scheme(self.out.dtype)

    def outputs(self, empty: Empty) -> Tensor:
        return self.new_lse(empty)

    def reference(self) -> Tensor:
        out, lse = super().reference()
        if self.out_scale is not None:
            out, _ = self.quantiser.quantised(out, self.out.dtype)
        self.out.copy_(out)
        return lse

    def launch(self, plan: Plan, config: AttentionConfig | None = None) -> Tensor:
        lse, scheme = self.outputs(plan.empty), None
        if self.out_scale is not None:
            scheme = self.quantiser.constants(self.out.dtype, torch.float32, plan.card)
        self.launch_into(plan, config, self.out, lse, static_scale=self.out_scale, SCHEME=scheme)
        return lse
