"""Linear attention and the gated norm, against vLLM's kernels and against a copy."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusion_kernels
from fusion_kernels.linear_attention.lightning import LightningAttention
from fusion_passes.testing.accuracy import relative_error
from fusion_passes.timing import copy_bandwidth
from tools.bench.attention import COLD_BYTES, Call, check_calls, time_layers
from tools.bench.jobs import Job, Measurements, row
from tools.bench.kernels import randn, time_calls

HEAD_DIM = 128
DECODES = (1, 8, 32, 128, 256)
PREFILLS = {
    "8 x 256": [256] * 8,
    "8 x 1024": [1024] * 8,
    "8 of 100 to 4096": [4096, 100, 1500, 700, 256, 2200, 333, 1024],
    "1 x 8192": [8192],
}


@dataclass
class Batch:
    """Requests that resume from float32 states in shuffled slots."""

    heads: int
    counts: list[int]

    def __post_init__(self) -> None:
        self.qkv = randn(sum(self.counts), self.heads, 3 * HEAD_DIM)
        self.slopes = 2 ** -torch.linspace(0.125, 8, self.heads, device="cuda")
        self.order = torch.randperm(len(self.counts)).tolist()
        self.slots = torch.tensor(self.order, device="cuda").int()
        ends = torch.tensor([0, *self.counts], device="cuda").cumsum(0).int()
        self.starts = None if max(self.counts) == 1 else ends

    def state(self) -> Tensor:
        return torch.randn(len(self.counts), self.heads, HEAD_DIM, HEAD_DIM, device="cuda")

    def ours(self, state: Tensor, silu: bool = False) -> Tensor:
        return torch.ops.fusion.lightning_attention(
            *self.qkv.chunk(3, -1), self.slopes, state, self.slots, self.starts, silu=silu
        )

    def reference(self, state: Tensor, silu: bool) -> Tensor:
        """The first request's output, from the op's definition."""
        rows, slot = self.qkv[: self.counts[0]].chunk(3, -1), self.slots[:1]
        starts = None if self.starts is None else self.starts[:2]
        return LightningAttention.bind(
            *rows, self.slopes, state, slot, starts, silu=silu
        ).reference()

    def vllm(self) -> Call:
        """Its kernels alone: the float32 that they need, the layout and the lengths are given."""
        from vllm.model_executor.layers import lightning_attn

        qkv = self.qkv.float()
        if self.starts is None:
            rows = [x[:, :, None].contiguous() for x in qkv.chunk(3, -1)]
            decode = lightning_attn.linear_decode_forward_triton
            return lambda state: decode(*rows, state, self.slopes, self.slots)
        pieces = [
            [x.transpose(0, 1)[None].contiguous() for x in piece.chunk(3, -1)]
            for piece in qkv.split(self.counts)
        ]

        def prefill(state: Tensor) -> Any:
            outs = []
            for piece, slot in zip(pieces, self.order, strict=True):
                out, states = lightning_attn.lightning_attention(
                    *piece, self.slopes, kv_history=state[slot, None]
                )
                state[slot] = states[0, :, -1]
                outs.append(out[0].transpose(0, 1))
            return outs

        return prefill

    def calls(self) -> dict[str, Call]:
        with_silu = functools.partial(self.ours, silu=True)
        return {"vLLM": self.vllm(), "ours": self.ours, "ours with SiLU": with_silu}


def lightning(heads: int) -> Measurements:
    fusion_kernels.set_pdl(False)
    batches = {f"decode, {heads} heads, batch {n}": Batch(heads, [1] * n) for n in DECODES}
    batches |= {f"prefill, {heads} heads, {k}": Batch(heads, n) for k, n in PREFILLS.items()}

    for batch in batches.values():
        state = batch.state()
        expected = [batch.reference(state.clone(), silu) for silu in (False, True)]
        for name, call in batch.calls().items():
            out = call(state.clone())
            first = out[0] if isinstance(out, list) else out[: batch.counts[0]]
            error = relative_error(first, expected["SiLU" in name].double())
            # vLLM 0.26's prefill decays the state once too little between blocks.
            assert error < (0.01 if "ours" in name else 0.1), f"{name} is {error:.3f} away"
    torch.cuda.empty_cache()
    yield None

    bandwidth = copy_bandwidth()
    for label, batch in batches.items():
        size, case = batch.state().nbytes, f"lightning {label}"
        count = min(-(-COLD_BYTES // size), 64) if batch.starts is None else 1
        layers = [batch.state() for _ in range(count)]
        for implementation, call in batch.calls().items():
            timing = time_layers(call, layers)
            yield row(case, "GPU us", implementation, timing)
            if batch.starts is None and size >= 2**26:
                yield row(case, "share of copy", implementation, 2 * size / bandwidth / timing.us)


def gated_norm() -> Measurements:
    from vllm.third_party.flash_linear_attention.ops.layernorm_guard import rmsnorm_fn

    fusion_kernels.set_pdl(False)
    weight = randn(8192)
    calls: dict[str, Any] = {
        "inductor": torch.compile(
            lambda x, gate: F.rms_norm(x, weight.shape, weight, 1e-6) * gate.sigmoid(),
            dynamic=False,
        ),
        "vLLM": lambda x, gate: rmsnorm_fn(x, weight, None, gate, 1e-6, activation="sigmoid"),
        "ours": lambda x, gate: torch.ops.fusion.gated_rms_norm(x, gate, weight),
    }
    for tokens in (1, 32, 4096):
        check_calls({n: lambda x, f=f: f(*x) for n, f in calls.items()}, randn(2, tokens, 8192))
    yield None
    for tokens in (1, 32, 4096):
        examples = [list(randn(2, tokens, 8192)) for _ in range(4)]
        for name, call in calls.items():
            yield row(f"gated norm, {tokens} tokens", "GPU us", name, time_calls(call, examples))


@dataclass
class Mixer:
    """A decode of Qwen3.5-4B's delta net or of Nemotron-H 8B's Mamba2, with vLLM's layouts."""

    is_delta: bool
    batch: int

    def __post_init__(self) -> None:
        groups, heads, size = (16, 32, 128) if self.is_delta else (8, 128, 64)
        self.shape = self.batch + 1, heads, size, HEAD_DIM
        widths = [groups * HEAD_DIM, groups * HEAD_DIM, heads * size]
        self.qkv = randn(self.batch, sum(widths))
        parts = zip(self.qkv.split(widths, 1), (groups, groups, heads), strict=True)
        self.q, self.k, self.v = (x.unflatten(1, (count, -1)) for x, count in parts)
        self.decay, self.beta = randn(2, self.batch, heads)
        self.rates, self.bias, self.skip = -randn(3, heads).abs().float()
        self.slots = torch.randperm(self.batch, device="cuda").int() + 1

    def ours(self, state: Tensor) -> Tensor:
        delta = {"beta": self.beta, "l2_eps": 1e-6, "log_rates": True, "sigmoid": True}
        return torch.ops.fusion.gated_recurrence(
            self.q, self.k, self.v, self.decay, state, rates=self.rates, decay_bias=self.bias,
            transposed=True, slots=self.slots, settled=True,
            **delta if self.is_delta else {"rule": "selective", "skip": self.skip},
        )  # fmt: skip

    def vllm(self, state: Tensor) -> Tensor:
        from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update
        from vllm.third_party.flash_linear_attention import ops

        out = self.v.new_empty(self.v.shape)
        if self.is_delta:
            ops.fused_recurrent_gated_delta_rule_packed_decode(
                mixed_qkv=self.qkv, a=self.decay, b=self.beta, A_log=self.rates, dt_bias=self.bias,
                scale=1.0, initial_state=state, out=out[:, None], ssm_state_indices=self.slots,
                use_qk_l2norm_in_kernel=True,
            )  # fmt: skip
            return out
        each = (self.decay, self.rates, self.skip, self.bias)
        steps, rates, skip, bias = (x[..., None].expand(*x.shape, out.shape[2]) for x in each)
        selective_state_update(
            state, self.v, steps, rates[..., None].expand(self.shape[1:]), self.k, self.q, D=skip,
            dt_bias=bias, dt_softplus=True, state_batch_indices=self.slots, out=out,
        )  # fmt: skip
        return out


def recurrence() -> Measurements:
    fusion_kernels.set_pdl(False)
    cases = {
        f"recurrence {name}, {dtype} state, batch {n}": (Mixer(name == "Qwen3.5", n), dtype)
        for name in ("Qwen3.5", "Nemotron-H")
        for dtype in ("float32", "bfloat16")
        for n in DECODES
    }
    for mixer, dtype in cases.values():
        state = randn(*mixer.shape).to(getattr(torch, dtype))
        assert relative_error(mixer.ours(state.clone()), mixer.vllm(state)) < 0.01
    torch.cuda.empty_cache()
    yield None

    bandwidth = copy_bandwidth()
    for case, (mixer, dtype) in cases.items():
        state = randn(*mixer.shape).to(getattr(torch, dtype))
        size = state[1:].nbytes
        layers = [state.clone() for _ in range(min(-(-COLD_BYTES // size), 64))]
        for name, call in (("vLLM", mixer.vllm), ("ours", mixer.ours)):
            yield row(case, "GPU us", name, timing := time_layers(call, layers))
            if mixer.batch >= 32:
                yield row(case, "share of copy", name, 2 * size / bandwidth / timing.us)


def jobs() -> list[Job]:
    lightnings = [Job(lightning, {"heads": heads}, 8) for heads in (8, 64)]
    return [*lightnings, Job(gated_norm), Job(recurrence, gigabytes=8)]
