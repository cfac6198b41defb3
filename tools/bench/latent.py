"""Latent attention against FlashMLA, FlashAttention-3 and vLLM's Triton kernel, and its top-k."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fusion_kernels
from fusion_kernels.mla.head_linear import HeadLinear
from tools.bench.attention import (
    COLD_BYTES,
    MAX_MODEL_LEN,
    Call,
    check_calls,
    lengths_of,
    time_layers,
)
from tools.bench.jobs import Job, Measurements, row
from tools.bench.kernels import randn, time_calls
from tools.latent_caches import packed

WIDTHS, PAGE, TOP_K, SCALE = (512, 64), 64, 2048, 192**-0.5
DENSE = {
    16: [(batch, 4096) for batch in (1, 8, 32, 48, 64, 96, 128)]
    + [(1, 128), (1, 16384), (8, 128), (32, 128), (32, 1024), (256, 128), (256, 2048)],
    32: [(1, 128), (1, 4096), (8, 4096), (64, 4096)],
    128: [(1, 128), (1, 4096), (8, 4096), (64, 4096)],
}
SPARSE_DECODES, SPARSE_PREFILL, SPARSE_CONTEXT = (1, 8, 32, 128), 4096, 8192
ops = torch.ops.fusion


def _layers(make: Callable[[], Tensor], bytes_read: int) -> list[Tensor]:
    return [make() for _ in range(min(-(-COLD_BYTES // bytes_read), 64))]


@dataclass
class Dense:
    """Requests of one query token, with their blocks shuffled."""

    heads: int
    requests: int
    keys: int
    uneven: bool = False

    def __post_init__(self) -> None:
        blocks = self.keys // PAGE
        self.q = randn(self.requests, self.heads, sum(WIDTHS))
        self.parts = self.q.split(WIDTHS, -1)
        self.starts = torch.arange(self.requests + 1, device="cuda").int()
        self.lengths = lengths_of(self.requests, self.keys, self.uneven)
        self.table = self.starts.new_zeros(self.requests, MAX_MODEL_LEN // PAGE)
        self.table[:, :blocks] = torch.randperm(self.requests * blocks).view(-1, blocks)
        self.bytes = 2 * self.requests * self.keys * sum(WIDTHS)

    def cache(self) -> Tensor:
        return randn(self.requests * self.keys // PAGE, PAGE, sum(WIDTHS))

    def ours(self, cache: Tensor) -> Tensor:
        tables = self.table, self.lengths
        return ops.mla_decode(*self.parts, cache, *tables, scale=SCALE, settled_tables=True)[0]

    def flash_mla(self) -> Call:
        """Its first call makes the plan, which is not timed."""
        from vllm.v1.attention.ops.flashmla import flash_mla_with_kvcache, get_mla_metadata

        plan, _ = get_mla_metadata()
        return lambda cache: flash_mla_with_kvcache(
            self.q[:, None], cache[:, :, None], self.table, self.lengths, WIDTHS[0], plan,
            softmax_scale=SCALE,
        )[0][:, 0]  # fmt: skip

    def flash_attention(self) -> Call:
        """vLLM's default on Hopper, with the plan that it captures."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        plan = get_scheduler_metadata(
            self.requests, 1, MAX_MODEL_LEN, self.heads, 1, WIDTHS[1], self.lengths,
            headdim_v=WIDTHS[0], cu_seqlens_q=self.starts, page_size=PAGE, causal=True,
            num_splits=32,
        )  # fmt: skip
        return lambda cache: flash_attn_varlen_func(
            self.parts[1], *cache[:, :, None].split(WIDTHS, -1)[::-1], q_v=self.parts[0],
            max_seqlen_q=1, cu_seqlens_q=self.starts, max_seqlen_k=MAX_MODEL_LEN,
            seqused_k=self.lengths, block_table=self.table, softmax_scale=SCALE, causal=True,
            fa_version=3, scheduler_metadata=plan, num_splits=32,
        )  # fmt: skip

    def triton(self) -> Call:
        """Told the length, and without the backend's copy of q and its zeroing of the output."""
        from vllm.v1.attention.backends.mla.triton_mla import _compute_num_kv_splits
        from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

        splits, one = _compute_num_kv_splits(self.keys, 132), torch.ones((), device="cuda")
        out, lse = self.parts[0].contiguous(), self.q.new_empty(self.q.shape[:2])
        partial = one.new_empty(*self.q.shape[:2], splits, WIDTHS[0] + 1)

        def call(cache: Tensor) -> Tensor:
            keys = cache[:, :, None]
            decode_attention_fwd(
                self.q, keys, keys[..., : WIDTHS[0]], out, lse, self.table, self.lengths, partial,
                splits, SCALE, PAGE, k_scale=one, v_scale=one, is_mla=True,
            )  # fmt: skip
            return out

        return call

    def calls(self) -> dict[str, Call]:
        theirs = {"FA3": self.flash_attention(), "vLLM's Triton": self.triton()}
        return {"FlashMLA": self.flash_mla(), **theirs, "ours": self.ours}


class Layer(Dense):
    """With the up-projections around the attention, which we take over together with it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.unprojected = randn(self.requests, self.heads, 128)
        self.weights = randn(self.heads, 128, WIDTHS[0]) / 16, randn(self.heads, WIDTHS[0], 128)

    def ours(self, cache: Tensor) -> Tensor:
        self.parts = HeadLinear.run(self.unprojected, self.weights[0], True), self.parts[1]
        return HeadLinear.run(super().ours(cache), self.weights[1], True)

    def calls(self) -> dict[str, Call]:
        attend, out = self.flash_attention(), torch.empty_like(self.unprojected)

        def theirs(cache: Tensor) -> Tensor:
            q = torch.bmm(self.unprojected.transpose(0, 1), self.weights[0])
            self.parts = q.transpose(0, 1), self.parts[1]
            torch.bmm(attend(cache).transpose(0, 1), self.weights[1], out=out.transpose(0, 1))
            return out

        return {"FA3 and cuBLAS": theirs, "ours": self.ours}


@dataclass
class Sparse:
    """Decodes over a packed cache of their own, or a prefill's tokens over one bfloat16 context."""

    heads: int
    tokens: int
    is_decode: bool

    def __post_init__(self) -> None:
        self.q = randn(self.tokens, self.heads, sum(WIDTHS))
        order = torch.rand(self.tokens, SPARSE_CONTEXT, device="cuda").argsort()
        first = torch.arange(self.tokens, device="cuda")[:, None] * SPARSE_CONTEXT * self.is_decode
        self.indices = (order[:, :TOP_K] + first).int()
        # FlashMLA takes 64 or 128 heads, so vLLM pads them. That copy is not timed.
        self.padded = torch.nn.functional.pad(self.q, (0, 0, 0, -self.heads % 64))
        self.bytes = self.tokens * TOP_K * 656 if self.is_decode else COLD_BYTES

    def cache(self) -> Tensor:
        cache = randn(SPARSE_CONTEXT // PAGE, PAGE, sum(WIDTHS))
        return packed(cache, WIDTHS[0]).repeat(self.tokens, 1, 1) if self.is_decode else cache

    def ours(self, cache: Tensor) -> Tensor:
        return ops.mla_sparse(*self.q.split(WIDTHS, -1), cache, self.indices, SCALE)[0]

    def calls(self) -> dict[str, Call]:
        from vllm.v1.attention.ops import flashmla

        plan, _ = flashmla.get_mla_metadata()

        def decode(cache: Tensor) -> Tensor:
            return flashmla.flash_mla_with_kvcache(
                self.padded[:, None], cache[:, :, None], None, None, WIDTHS[0], plan,
                softmax_scale=SCALE, is_fp8_kvcache=True, indices=self.indices[:, None],
            )[0][:, 0, : self.heads]  # fmt: skip

        def prefill(cache: Tensor) -> Tensor:
            keys = cache.view(-1, 1, sum(WIDTHS))
            out = flashmla.flash_mla_sparse_fwd(self.padded, keys, self.indices[:, None], SCALE)[0]
            return out[:, : self.heads]

        return {"FlashMLA": decode if self.is_decode else prefill, "ours": self.ours}


def _compare(cases: dict[str, Any]) -> Measurements:
    calls = {label: case.calls() for label, case in cases.items()}
    for pdl in (False, True):
        fusion_kernels.set_pdl(pdl)
        for label, case in cases.items():
            check_calls(calls[label], case.cache())
    torch.cuda.empty_cache()
    yield None
    for label, case in cases.items():
        layers = _layers(case.cache, case.bytes)
        for implementation, call in calls[label].items():
            yield row(label, "GPU us", implementation, time_layers(call, layers))
        fusion_kernels.set_pdl(False)
        yield row(label, "GPU us", "ours without PDL", time_layers(case.ours, layers))
        fusion_kernels.set_pdl(True)


def latent_decode(heads: int) -> Measurements:
    label = f"latent decode, {heads} heads"
    cases = {f"{label}, {b} x {n}": Dense(heads, b, n) for b, n in DENSE[heads]}
    uneven = {f"{label}, {b} x 4096, uneven": Dense(heads, b, 4096, True) for b in (32, 96)}
    return _compare(cases | uneven)


def latent_layer() -> Measurements:
    sizes = [(batch, keys) for batch in (1, 2, 4, 8, 32, 48) for keys in (128, 4096, 16384)]
    cases = {f"latent layer, {b} x {n}": Layer(16, b, n) for b, n in sizes}
    return _compare(cases | {"latent layer, 32 x 4096, uneven": Layer(16, 32, 4096, True)})


def sparse(heads: int) -> Measurements:
    cases = {
        f"sparse decode, {heads} heads, batch {batch}": Sparse(heads, batch, True)
        for batch in SPARSE_DECODES
    }
    label = f"sparse prefill, {heads} heads, {SPARSE_PREFILL} tokens"
    return _compare(cases | {label: Sparse(heads, SPARSE_PREFILL, False)})


def top_k() -> Measurements:
    from vllm import _custom_ops

    def theirs(scores: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        out = starts.new_empty(len(scores), TOP_K)
        _custom_ops.top_k_per_row_prefill(
            scores, starts, ends, out, len(scores), *scores.stride(), TOP_K
        )
        return out

    calls: dict[str, Any] = {
        "vLLM": theirs,
        "torch.topk": lambda scores, *_: scores[:, 8:].topk(TOP_K, sorted=False).indices,
        "ours": lambda scores, *bounds: ops.top_k_per_row(scores, TOP_K, *bounds),
    }
    examples = {}
    for rows, columns in ((1, 8192), (32, 8192), (32, 65536), (4096, 8192)):
        bounds = torch.tensor([[8], [columns]], device="cuda").int().repeat(1, rows)
        examples[f"{rows} x {columns}"] = given = [
            torch.randn(rows, columns, device="cuda"),
            *bounds,
        ]
        found = [
            given[0][:, 8:].gather(1, call(*given).long()).sort()[0] for call in calls.values()
        ]
        assert all(map(functools.partial(torch.equal, found[0]), found))
    yield None
    for label, given in examples.items():
        for implementation, call in calls.items():
            yield row(f"top-k, {label}", "GPU us", implementation, time_calls(call, [given]))


def latent_write() -> Measurements:
    """From the projections to q and a filled cache, at DeepSeek-V2-Lite's sizes."""
    from vllm import _custom_ops

    fusion_kernels.set_pdl(False)
    table, weight, one = randn(32768, WIDTHS[1]), randn(WIDTHS[0]), torch.ones((), device="cuda")

    @torch.compile(options={"combo_kernels": True, "benchmark_combo_kernel": True})
    def native(q: Tensor, down: Tensor, positions: Tensor) -> Any:
        cos, sin = table[positions, None].chunk(2, -1)

        def turn(x: Tensor) -> Tensor:
            a, b = x[..., 0::2], x[..., 1::2]
            return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2)

        latent, key = down.split(WIDTHS, 1)
        latent = torch.nn.functional.rms_norm(latent, weight.shape, weight, 1e-6)
        return q.slice_scatter(turn(q[..., 128:]), 2, 128), latent, turn(key[:, None])[:, 0]

    def unfused(q: Tensor, down: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        q, *rows = native(q, down, positions)
        _custom_ops.concat_and_cache_mla(*rows, cache, positions, "auto", one)
        return q

    def ours(q: Tensor, down: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        return ops.mla_rope_cache(
            q, *down.split(WIDTHS, 1), *table.chunk(2, 1), *cache[:, None].split(WIDTHS, 3),
            positions, positions, weight, interleaved=True, paged=True,
        )[0]  # fmt: skip

    def example(tokens: int) -> list[Tensor]:
        cache = torch.zeros_like(randn(tokens // PAGE + 1, PAGE, sum(WIDTHS)))
        positions = torch.arange(tokens, device="cuda")
        return [randn(tokens, 16, 192), randn(tokens, sum(WIDTHS)), positions, cache]

    inputs = example(512)
    for tensor in inputs[:3]:
        torch._dynamo.mark_dynamic(tensor, 0)
    for q, down, positions, cache in (inputs, example(1)):
        expected = unfused(q, down, positions, theirs := cache.clone()), theirs
        found = ours(q, down, positions, cache), cache
        torch.testing.assert_close(found, expected, atol=0.1, rtol=0.03)
    yield None
    for tokens in (1, 32, 4096):
        examples = [example(tokens) for _ in range(4)]
        for name, function in (("vLLM", unfused), ("ours", ours)):
            yield row(
                f"latent write, {tokens} tokens", "GPU us", name, time_calls(function, examples)
            )


def jobs() -> list[Job]:
    found = [Job(latent_decode, {"heads": heads}) for heads in DENSE]
    found += [Job(sparse, {"heads": heads}, 6) for heads in (16, 64, 128)]
    return [*found, Job(latent_layer, gigabytes=6), Job(top_k), Job(latent_write)]
