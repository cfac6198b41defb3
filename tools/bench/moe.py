"""A mixture of experts from its input to its sum, against vLLM's kernels for the same steps."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusion_kernels
from fusion_kernels.cards.card import HOPPER
from fusion_kernels.cards.problem import Baseline
from fusion_kernels.runtime.op import FP8
from fusion_passes.testing.accuracy import relative_error
from tools.bench.jobs import Job, Measurements, row
from tools.bench.kernels import randn, time_calls

# Experts, top-k, hidden and inner size.
SHAPES = {
    "qwen3-30b-a3b": (128, 8, 2048, 768),
    "deepseek-v2-lite": (64, 6, 2048, 1408),
    "mixtral-8x7b": (8, 2, 4096, 14336),
    "deepseek-v3 over 8 GPUs": (256, 8, 7168, 256),
}
GPT_OSS = {"gpt-oss-20b": (32, 4, 2880, 2880)}
FOUR_BITS = [("qwen3-30b-a3b", stored) for stored in ("AWQ", "W4A16", "NVFP4")]
FOUR_BITS += [("mixtral-8x7b", "GPTQ"), ("gpt-oss-20b", "MXFP4")]
TOKENS = (1, 4, 16, 32, 64)
ops = torch.ops.fusion


@dataclass
class Mixture:
    name: str
    stored: str = ""
    """Nothing for bfloat16, `FP8` with a scale for each matrix, or `block FP8`."""

    def __post_init__(self) -> None:
        experts, self.top_k, self.hidden, inner = SHAPES[self.name]
        sizes = (2 * inner, self.hidden), (self.hidden, inner)
        self.router = randn(experts, self.hidden) / self.hidden**0.5
        self.weights = [randn(experts, n, k) for n, k in sizes]
        self.scales: list[Any] = [None, None]
        for index, (n, k) in enumerate(sizes):
            if self.stored:
                blocks = (n // 128, k // 128) if "block" in self.stored else (1, 1)
                self.scales[index] = (0.5 + torch.rand(experts, *blocks, device="cuda")) / k**0.5
                self.weights[index] = self.weights[index].to(FP8)
            else:
                self.weights[index] /= k**0.5
        torch.cuda.empty_cache()

    def inputs(self, tokens: int) -> list[list[Tensor]]:
        """Each chooses other experts, so that the weights come from memory."""
        return [[x] for x in randn(20, tokens, self.hidden)]

    def ours(self, x: Tensor) -> Tensor:
        if len(x) <= HOPPER.most_tokens("router_linear", against=Baseline.CUBLAS):
            (logits,) = ops.router_linear(x, self.router, constant_weights=True)
        else:
            logits = F.linear(x, self.router)
        weights, ids = ops.moe_route(logits, self.top_k, renormalize=True)
        return ops.moe_experts(x, ids, weights, *self.weights, *self.scales)

    def vllm(self, x: Tensor) -> Tensor:
        from vllm.model_executor.layers.fused_moe import config, fused_experts, fused_topk

        stored = None
        if self.stored == "FP8":
            stored = config.fp8_w8a8_moe_quant_config(*(x.flatten() for x in self.scales))
        elif self.stored:
            stored = config.fp8_w8a8_moe_quant_config(*self.scales, block_shape=[128, 128])
        weights, ids, _ = fused_topk(x, F.linear(x, self.router), self.top_k, True)
        return fused_experts(x, *self.weights, weights, ids, quant_config=stored)


def mixture(name: str, stored: str = "") -> Measurements:
    block = Mixture(name, stored)
    for tokens in TOKENS:
        x = block.inputs(tokens)[0][0]
        # A near tie in the router may give one token another expert.
        errors = sorted(map(relative_error, block.ours(x), block.vllm(x)))
        assert errors[tokens // 2] < (0.1 if stored else 0.01), errors
    yield None
    for tokens in TOKENS:
        case, inputs = (
            f"mixture {name} {stored}".strip() + f", {tokens} tokens",
            block.inputs(tokens),
        )
        yield row(case, "GPU us", "vLLM", time_calls(block.vllm, inputs))
        yield row(case, "GPU us", "ours", time_calls(block.ours, inputs))
        fusion_kernels.set_pdl(False)
        yield row(case, "GPU us", "ours without PDL", time_calls(block.ours, inputs))
        fusion_kernels.set_pdl(True)


def four_bits(name: str, stored: str) -> Measurements:
    """vLLM's own layer, from the router's logits on, before and after it is taken over."""
    from fusion_passes.vllm.takeovers.experts import Experts
    from fusion_passes.vllm.takeovers.takeover import Place
    from tools import four_bit_mixtures

    sizes, case = {**SHAPES, **GPT_OSS}[name], f"mixture {name} {stored}"
    with four_bit_mixtures.one_rank("cuda"):
        given = ("gpt-oss", sizes, "cuda", "triton") if name in GPT_OSS else (stored, sizes, "cuda")
        config, runner = four_bit_mixtures.loaded(*given)
        place = Place(torch.device("cuda"), True, config, runner)
        assert (reason := Experts().unsupported(place)) is None, reason
        forward = functools.partial(four_bit_mixtures.forward, runner)
        yield None
        for implementation in ("vLLM", "ours"):
            for tokens in TOKENS:
                torch.manual_seed(tokens)
                inputs = [[randn(tokens, sizes[2]), randn(tokens, sizes[0])] for _ in range(20)]
                timing = time_calls(forward, inputs)
                yield row(f"{case}, {tokens} tokens", "GPU us", implementation, timing)
            Experts().install(place)


def jobs() -> list[Job]:
    quantised = [{"name": "qwen3-30b-a3b", "stored": stored} for stored in ("FP8", "block FP8")]
    return [
        Job(mixture, given, gigabytes=5)
        for given in (*({"name": name} for name in SHAPES), *quantised)
    ] + [
        Job(four_bits, {"name": name, "stored": stored}, gigabytes=5) for name, stored in FOUR_BITS
    ]
