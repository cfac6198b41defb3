"""Calls of the vLLM ops that have an override, spelled as vLLM's layers spell them.

The tests compare each with and without its override, and the benchmarks time both.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn


@dataclass
class Case:
    override: str
    call: Callable[..., Any]
    """Returns what it computed or wrote, in a form that does not depend on the order of ties."""
    inputs: list[Tensor]
    reference: Callable[..., Any]
    """The same in PyTorch."""
    compared: Callable[[Any], Any] = lambda result: result


class Cases:
    """Each public method is a case. It needs a current `VllmConfig`, as a layer does."""

    def __init__(self, tokens: int, device: str, hidden: int = 4096) -> None:
        from vllm import _custom_ops, ir

        self.tokens, self.device, self.hidden = tokens, device, hidden
        self.ops, self.ir = _custom_ops, ir.ops
        self.generator = torch.Generator(device).manual_seed(0)

    @classmethod
    def names(cls) -> list[str]:
        return [n for n, f in vars(cls).items() if callable(f) and not n.startswith("_")]

    def _randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, device=self.device, generator=self.generator).to(dtype)

    def _choices(self, rows: int, count: int, among: int) -> Tensor:
        return self._randn(rows, among, dtype=torch.float32).topk(count).indices

    def rms_norm(self) -> Case:
        inputs = [self._randn(self.tokens, self.hidden), self._randn(self.hidden)]
        calls = self.ir.rms_norm, self.ir.rms_norm.impls["native"].impl_fn
        call, reference = (functools.partial(f, epsilon=1e-6) for f in calls)
        return Case("rms_norm", call, inputs, reference)

    def add_rms_norm(self) -> Case:
        inputs = [*self._randn(2, self.tokens, self.hidden), self._randn(self.hidden)]
        op = self.ir.fused_add_rms_norm
        call, reference = (
            functools.partial(f, epsilon=1e-6)
            for f in (op.maybe_inplace, op.impls["native"].impl_fn)
        )
        return Case("add_rms_norm", call, inputs, reference)

    def rotary_embedding(self) -> Case:
        from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

        layer = RotaryEmbedding(128, 128, 8192, 1e4, True, torch.bfloat16).to(self.device)
        sizes = self.hidden, self.hidden // 4, self.hidden // 4
        q, k, _ = self._randn(self.tokens, sum(sizes)).split(sizes, 1)
        inputs = [self._choices(1, self.tokens, 8192)[0], q, k]
        return Case("rotary_embedding", layer.forward_cuda, inputs, layer.forward_native)

    def _gate(self, name: str, layer: Any) -> Case:
        return Case(
            name, layer, [3 * self._randn(self.tokens, 6 * self.hidden)], layer.forward_native
        )

    def silu_and_mul(self) -> Case:
        from vllm.model_executor.layers.activation import SiluAndMul

        return self._gate("silu_and_mul", SiluAndMul())

    def silu_and_mul_with_clamp(self) -> Case:
        from vllm.model_executor.layers.activation import SiluAndMulWithClamp

        return self._gate("silu_and_mul_with_clamp", SiluAndMulWithClamp(2.0, 1.702, 1.0))

    def _slots(self) -> tuple[Tensor, int]:
        blocks = self.tokens // 16 + 2
        return self._choices(1, self.tokens, 16 * blocks)[0], blocks

    def paged_cache_write(self, stored: str = "auto") -> Case:
        (slots, blocks), (k, v) = self._slots(), self._randn(2, self.tokens, 8, 128)
        scale = torch.full((), 1.0 if stored == "auto" else 0.5, device=self.device)
        caches = k.new_zeros(
            2, blocks, 16, 8, 128, dtype=k.dtype if stored == "auto" else torch.uint8
        )

        def call(k_cache: Tensor, v_cache: Tensor) -> Any:
            self.ops.reshape_and_cache_flash(k, v, k_cache, v_cache, slots, stored, scale, scale)
            return k_cache, v_cache

        def reference(*caches: Tensor) -> Any:
            for cache, x in zip(caches, (k, v), strict=True):
                cache.flatten(0, 1)[slots] = (
                    x if stored == "auto" else (2 * x).to(FP8).view(cache.dtype)
                )
            return caches

        return Case("paged_cache_write", call, [*caches], reference)

    def paged_cache_write_fp8(self) -> Case:
        return self.paged_cache_write("fp8")

    def latent_cache_write(self) -> Case:
        (slots, blocks), rows = self._slots(), self._randn(self.tokens, 576)
        parts, one = rows.split((512, 64), 1), torch.ones((), device=self.device)

        def call(cache: Tensor) -> Tensor:
            self.ops.concat_and_cache_mla(*parts, cache, slots, "auto", one)
            return cache

        def reference(cache: Tensor) -> Tensor:
            return cache.flatten(0, 1).index_copy(0, slots, rows).view_as(cache)

        return Case("latent_cache_write", call, [rows.new_zeros(blocks, 16, 576)], reference)

    def vision_attention(self) -> Case:
        from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

        lengths, heads = [self.tokens, self.tokens // 2 + 3], self.hidden // 256
        starts = torch.tensor([0, *lengths], device=self.device).cumsum(0).int()
        options = {"cu_seqlens": starts, "max_seqlen": torch.tensor(max(lengths))}

        def reference(*qkv: Tensor) -> Tensor:
            images = zip(*(x.transpose(1, 2).split(lengths, 2) for x in qkv), strict=True)
            return torch.cat([F.scaled_dot_product_attention(*x) for x in images], 2).transpose(
                1, 2
            )

        call = functools.partial(MMEncoderAttention(heads, 80, 80**-0.5), **options)
        return Case(
            "vision_attention", call, [*self._randn(3, 1, sum(lengths), heads, 80)], reference
        )

    def group_quant(self, by_columns: bool = False) -> Case:
        x, groups = self._randn(self.tokens, self.hidden), self.hidden // 128
        scales = x.new_empty(groups, self.tokens, dtype=torch.float32).t()

        def call(steps: Tensor, scales: Tensor) -> Any:
            op = torch.ops._C.per_token_group_fp8_quant
            op(x, steps, scales, 128, 1e-10, -448.0, 448.0, False, by_columns, False)
            return steps, scales

        def reference(*unused: Tensor) -> Any:
            scales = x.float().unflatten(1, (groups, 128)).abs().amax(2) / 448
            return (x / scales.repeat_interleave(128, 1)).to(FP8), scales

        outs = [torch.empty_like(x, dtype=FP8), scales if by_columns else scales.contiguous()]
        return Case("group_quant", call, outs, reference)

    def group_quant_by_columns(self) -> Case:
        return self.group_quant(True)

    def scaled_mm(self, block: int = 0) -> Case:
        n, k = self.hidden // 2, self.hidden
        a, b = self._randn(self.tokens, k, dtype=FP8), self._randn(n, k, dtype=FP8).t()
        shapes = (
            ((k // block, self.tokens), (n // block, k // block))
            if block
            else ((1, self.tokens), (n, 1))
        )
        a_scales, b_scales = (self._randn(*s, dtype=torch.float32).abs().t() for s in shapes)

        def call(a: Tensor, b: Tensor) -> Tensor:
            return self.ops.cutlass_scaled_mm(a, b, a_scales, b_scales, torch.bfloat16)

        def reference(a: Tensor, b: Tensor) -> Tensor:
            across = b_scales.repeat_interleave(block or 1, 0).repeat_interleave(block or 1, 1)
            return (
                (a.float() * a_scales.repeat_interleave(block or 1, 1)) @ (b.float() * across)
            ).bfloat16()

        return Case("scaled_mm", call, [a, b], reference)

    def scaled_mm_in_blocks(self) -> Case:
        return self.scaled_mm(128)

    def moe_topk(self, scoring: str = "softmax") -> Case:
        def call(logits: Tensor, weights: Tensor, *tables: Tensor) -> Any:
            getattr(self.ops, f"topk_{scoring}")(weights, *tables, logits, True)
            return weights, *tables

        def reference(logits: Tensor, weights: Tensor, *tables: Tensor) -> Any:
            top, ids = (logits.softmax(1) if scoring == "softmax" else logits.sigmoid()).topk(8)
            sources = torch.arange(ids.numel(), device=self.device).view(8, -1).t()
            return top / top.sum(1, True), ids.int(), sources.int()

        logits = self._randn(self.tokens, 128, dtype=torch.float32)
        outs = [logits.new_empty(self.tokens, 8, dtype=t) for t in (None, torch.int32, torch.int32)]
        return Case("moe_topk", call, [logits, *outs], reference)

    def moe_topk_sigmoid(self) -> Case:
        return self.moe_topk("sigmoid")

    def moe_grouped_topk(self) -> Case:
        logits, bias = (self._randn(*s, dtype=torch.float32) for s in ((self.tokens, 256), (256,)))

        def call(logits: Tensor) -> Any:
            return torch.ops._moe_C.grouped_topk(logits, 8, 4, 8, True, 2.5, bias, 1)

        def reference(logits: Tensor) -> Any:
            keys = (logits.sigmoid() + bias).unflatten(1, (8, 32))
            closed = keys.topk(2).values.sum(2).topk(4, largest=False).indices
            keys = keys.scatter(1, closed[..., None].expand(-1, -1, 32), -torch.inf).flatten(1)
            top = logits.sigmoid().gather(1, ids := keys.topk(8).indices)
            return 2.5 * top / top.sum(1, True), ids

        def by_expert(result: Any) -> Tensor:
            return torch.zeros_like(logits).scatter(1, result[1].long(), result[0])

        return Case("moe_grouped_topk", call, [logits], reference, by_expert)

    def moe_align(self) -> Case:
        from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

        ids, size = self._choices(self.tokens, 8, 128).int(), 16 if self.tokens < 256 else 64

        def owners(result: Any) -> Any:
            """Each choice's expert, as the blocks give it, and the entries in use."""
            if len(result) == 2:
                return result
            choices, blocks, used = result[0][: result[2]], result[1], result[2]
            found = ids.new_full((ids.numel() + 1,), -1)
            found[choices.long()] = blocks.repeat_interleave(size)[:used]
            return found[:-1], used

        def reference(ids: Tensor) -> Any:
            blocks = (ids.flatten().bincount() + size - 1) // size
            return ids.flatten(), (size * blocks.sum(0, True)).int()

        return Case(
            "moe_align", lambda x: moe_align_block_size(x, size, 128), [ids], reference, owners
        )

    def moe_sum(self) -> Case:
        def call(x: Tensor, out: Tensor) -> Tensor:
            self.ops.moe_sum(x, out)
            return out

        inputs = [self._randn(self.tokens, *n, self.hidden // 2) for n in ((8,), ())]
        return Case("moe_sum", call, inputs, lambda x, out: x.sum(1))

    def top_k_per_row(self, is_decode: bool = False) -> Case:
        rows, k, width = self.tokens, self.hidden // 2, 2 * self.hidden
        scores = self._randn(rows, width, dtype=torch.float32)
        ends = torch.full((rows,), width - 5, dtype=torch.int32, device=self.device)
        op = torch.ops._C.top_k_per_row_decode if is_decode else torch.ops._C.top_k_per_row_prefill
        first = 1 if is_decode else torch.zeros_like(ends)

        def call(out: Tensor) -> Tensor:
            op(scores, first, ends, out, rows, *scores.stride(), k)
            return out

        def reference(out: Tensor) -> Tensor:
            return scores[:, :-5].topk(k).indices

        def chosen(ids: Tensor) -> Tensor:
            return scores.gather(1, ids.long()).sort().values

        return Case("top_k_per_row", call, [ends.new_empty(rows, k)], reference, chosen)

    def top_k_per_row_in_decode(self) -> Case:
        return self.top_k_per_row(True)

    def repetition_penalties(self) -> Case:
        rows = min(self.tokens, 256)
        logits = self._randn(rows, 37 * self.hidden, dtype=torch.float32)
        masks = self._randn(2, *logits.shape) > 2.8
        rest = *masks, 1 + self._randn(rows, dtype=torch.float32).abs() / 1000

        def applying(function: Any) -> Any:
            return lambda logits: function(logits, *rest) or logits

        ops = self.ops.apply_repetition_penalties_cuda, self.ops.apply_repetition_penalties_torch
        return Case("repetition_penalties", applying(ops[0]), [logits], applying(ops[1]))

    def hc_head(self) -> Case:
        from vllm.model_executor.layers.mhc import HCHeadOp

        x, wide = self._randn(self.tokens, 4, self.hidden), torch.float32
        weight = self._randn(4, 4 * self.hidden, dtype=wide) / self.hidden**0.5
        scale, base = self._randn(1, dtype=wide), self._randn(4, dtype=wide)
        rest, layer = (weight, scale, base, 1e-6, 1e-6), HCHeadOp()

        def call(x: Tensor) -> Tensor:
            if type(layer) is not HCHeadOp:
                return layer(x, *rest)
            out = torch.empty_like(x[:, 0])  # The layer's own kernel needs TileLang.
            torch.ops.vllm.hc_head_triton(x, *rest[:3], out, self.hidden, *rest[3:], 4)
            return out

        def reference(x: Tensor) -> Tensor:
            mixes = F.rms_norm(x.flatten(1).float(), weight.shape[1:], eps=1e-6) @ weight.t()
            return (((mixes * scale + base).sigmoid() + 1e-6)[..., None] * x).sum(1).bfloat16()

        return Case("hc_head", call, [x], reference)


def outcome(case: Case, function: Callable[..., Any]) -> list[Tensor]:
    """What `function`, the case's call or its reference, gives on copies of the inputs."""
    copies = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)
        for x in case.inputs
    ]
    return torch.utils._pytree.tree_leaves(case.compared(function(*copies)))


def assert_same(found: list[Tensor], expected: list[Tensor], name: str) -> None:
    """Integers agree exactly. Floats agree to one step of their format, over the whole tensor."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs), name
            continue
        error = (ours.double() - theirs.double()).norm() / theirs.double().norm()
        steps = 8 if ours.dtype == torch.float32 else 1  # Its sums are not taken in a wider format.
        assert error <= steps * torch.finfo(ours.dtype).eps, f"{name} is {error:.2e} away"
