"""What pays on Hopper, as timed on an H100 and an H200. `docs/` has the benchmarks."""

import math

import torch

from fusion_kernels.cards.problem import (
    ALIGNMENT,
    DECODE_ROWS,
    DECODE_TOKENS,
    Baseline,
    Finding,
    Measured,
    Problem,
    Untimed,
)

_SMS = 132
_ALONE = "alone it saves no launch, and its call costs the host more than Inductor's does"
_FLOAT32 = "the kernels are tuned for bfloat16 and float16, not float32"
_MANY_HEADS = "vLLM's kernel is faster for so many heads"
_HEADS = (
    "only known to be faster on Hopper, in 16 bits, for head sizes from 64 that are multiples of 16"
)
_LATENTS = "only known to be faster on Hopper, in 16 bits, for a latent of 512 and 64 channels"


def _up_to(problem: Problem, limit: int, reason: str) -> str | None:
    return None if problem.tokens.is_at_most(limit) else reason.format(limit)


def _small_launch(problem: Problem) -> str | None:
    return None if problem.chained else _ALONE


def _quantiser(problem: Problem) -> str | None:
    if not problem.captured and problem.tokens.may_be_at_most(512):
        return "up to 512 tokens its call may cost more than it saves"
    return None


def _linear(problem: Problem) -> str | None:
    if problem.dtype == torch.float32:
        return _FLOAT32
    if not problem.tokens.may_be_at_most(DECODE_TOKENS):
        return f"above {DECODE_TOKENS} tokens cuBLAS is as fast"
    n, k = problem.widths
    reason = f"no kernel is known to beat cuBLAS at this token count on {n} x {k} weights"
    return None if problem.has_kernel else reason


def _quant_matmul(problem: Problem) -> str | None:
    if problem.dtype == torch.float32:
        return _FLOAT32
    if problem.widths[-1] % ALIGNMENT:
        return f"rows that are no multiple of {ALIGNMENT} bytes cannot be read at full speed"
    return _up_to(problem, DECODE_TOKENS, "above {} tokens CUTLASS and cuBLAS are faster")


def _quant_matmul_against_cublas(problem: Problem) -> str | None:
    is_slower = problem.scales == "tensor" and (problem.tokens.fixed or 0) > 32
    reason = "above 32 tokens cuBLAS is faster with scales per tensor"
    return _quant_matmul(problem) or (reason if is_slower else None)


def _bare_product(problem: Problem) -> str | None:
    limit = 32 if problem.scales == "blocks" else 1
    return _quant_matmul(problem) or _up_to(problem, limit, "above {} tokens CUTLASS is faster")


def _has_timed_heads(problem: Problem) -> bool:
    sizes_fit = all(64 <= size <= 512 and size % 16 == 0 for size in problem.widths)
    return problem.dtype.itemsize == 2 and sizes_fit


def _attention(problem: Problem) -> str | None:
    if not _has_timed_heads(problem):
        return Untimed(_HEADS)
    reason = "the kernel is slow where a head's channels do not lie side by side"
    return reason if problem.strided else None


def _attention_against_sdpa(problem: Problem) -> str | None:
    if reason := _attention(problem):
        return reason
    rows, mask = problem.tokens, problem.mask
    if mask is None and not problem.repeats_kv and (rows.fixed or 0) > DECODE_ROWS:
        return "PyTorch's own kernel is faster for a prefill with no mask, and copies nothing"
    has_bias = mask is not None and mask.is_floating_point
    if has_bias and not (problem.repeats_kv and rows.may_be_at_most(DECODE_ROWS)):
        return "PyTorch's own kernel is faster with a bias, except in a decode with repeat_kv"
    return None


def _paged_attention(problem: Problem) -> str | None:
    """It must keep up at any length of context, since one CUDA graph serves them all."""
    if not _has_timed_heads(problem):
        return _HEADS
    if problem.fp8:
        return "vLLM's kernel is faster on an FP8 cache"
    head_dim = problem.widths[0]
    if problem.heads <= 64:
        return _up_to(problem, DECODE_ROWS if head_dim <= 128 else 16, _MANY_HEADS)
    if head_dim > 128 and problem.heads <= _SMS:
        return _MANY_HEADS
    return _up_to(problem, 32 if head_dim <= 64 else 16, _MANY_HEADS)


def _has_timed_latents(problem: Problem) -> bool:
    return problem.dtype.itemsize == 2 and problem.widths == (512, 64)


def _mla_attention(problem: Problem) -> str | None:
    """Here `tokens` counts queries, not query rows."""
    if not _has_timed_latents(problem):
        return Untimed(_LATENTS)
    return _up_to(problem, 16, "above {} queries, the latents are expanded to keys and values")


def _mla_decode(problem: Problem) -> str | None:
    if not _has_timed_latents(problem):
        return _LATENTS
    return "not known to be faster on an FP8 cache" if problem.fp8 else None


def _mla_decode_against_flash(problem: Problem) -> str | None:
    """Latents have one head of keys, so `heads` counts requests.

    Without CUDA graphs, ours saves the host more than it loses on the GPU.
    """
    most = 2 if problem.captured else 48
    many = f"above {most} requests vLLM's kernels can be faster on long contexts"
    reason = _mla_decode(problem) or _up_to(problem, 16, _MANY_HEADS)
    return reason or (many if problem.heads > most else None)


def _lightning(problem: Problem) -> str | None:
    is_timed = (problem.dtype, problem.widths) == (torch.bfloat16, (128,))
    return None if is_timed else "only known to be faster on Hopper, in bfloat16, for heads of 128"


def _recurrence(problem: Problem) -> str | None:
    """The widths are those of k and v, in either order."""
    is_timed = problem.dtype.itemsize == 2 and max(problem.widths, default=0) == 128
    reason = "only known to be faster in 16 bits, on states of 128 by 64 to 128"
    return None if is_timed and min(problem.widths) >= 64 else Untimed(reason)


def _untimed_experts(problem: Problem) -> str | None:
    if problem.dtype.itemsize != 2:
        return "the experts' kernels are tuned for Hopper and 16-bit activations"
    if any(width % ALIGNMENT for width in problem.widths):
        return f"rows that are no multiple of {ALIGNMENT} values cannot be read at full speed"
    return None


def _experts(problem: Problem) -> str | None:
    reason = "above {} tokens the experts stay with PyTorch"
    return _untimed_experts(problem) or _up_to(problem, DECODE_TOKENS, reason)


def _experts_in_vllm(problem: Problem, limit: int = DECODE_TOKENS) -> str | None:
    """Once choices are sorted into blocks, FP8 weights lose to kernels that quantise x too."""
    limit = min(limit, problem.unsorted_tokens) if problem.fp8 else limit
    return _untimed_experts(problem) or _up_to(problem, limit, "above {} tokens vLLM is as fast")


def _four_bit_experts(problem: Problem) -> str | None:
    """Up to four choices for each expert on average. Beyond that, many need a second program."""
    limit = min(8 * problem.unsorted_tokens, DECODE_TOKENS)
    return _up_to(problem, limit, "above {} tokens vLLM is as fast")


def _four_bit_experts_against_marlin(problem: Problem) -> str | None:
    """On few or wide experts, Marlin itself comes close to the memory's bandwidth."""
    if problem.unsorted_tokens >= 8 and max(problem.widths[1:], default=0) <= 2048:
        limit = DECODE_TOKENS
    else:
        limit = 1 if problem.scales == "nvfp4" else min(2 * problem.unsorted_tokens, 4)
    untimed = Untimed("MXFP4 experts have not been timed against Marlin's")
    reason = _up_to(problem, limit, "above {} tokens Marlin is as fast")
    return reason or (untimed if problem.scales == "mxfp4" else None)


def _four_bit_experts_against_humming(problem: Problem) -> str | None:
    is_fine = problem.unsorted_tokens >= 8 and max(problem.widths[1:], default=0) <= 2048
    limit = DECODE_TOKENS if is_fine else min(8 * problem.unsorted_tokens, 16)
    reason = _up_to(problem, limit, "above {} tokens they have not been timed against Humming")
    return reason and Untimed(reason)


def _router_linear(problem: Problem) -> str | None:
    """It reads the weight once for each token."""
    is_few = problem.tokens.fixed is not None and problem.tokens.fixed <= 16
    return None if is_few else "the router's own kernel is for a fixed number of up to 16 tokens"


def _norm_and_router(problem: Problem) -> str | None:
    reason = "in a graph for more than {} tokens the router stays with cuBLAS"
    return _up_to(problem, DECODE_TOKENS, reason) or _untimed_experts(problem)


def _untimed(reason: str, portable: bool = False) -> Finding:
    return Finding(lambda _: Untimed(reason), portable)


def _four_bits_against_inductor(problem: Problem) -> str | None:
    if problem.scales == "int8":
        return Untimed("it has not been timed on them")
    return _up_to(problem, 32, "above {} tokens it is faster to unpack the weights for cuBLAS")


def _four_bits_against_marlin(problem: Problem) -> str | None:
    if problem.scales == "float4_e2m1":
        return _up_to(problem, 1, "on FP4 weights Marlin is faster from 2 tokens")
    return _up_to(problem, DECODE_TOKENS, "above {} tokens vLLM's kernels are faster")


def _four_bits_against_tinygemm(problem: Problem) -> str | None:
    """The time of PyTorch's op grows with each token. A width counts words of eight values."""
    if problem.tokens.may_be_at_most(7):
        if problem.scales == "narrow groups":
            return "below 8 tokens it needs groups of 128: on 32, PyTorch's op is faster"
        if 8 * math.prod(problem.widths) < 4096**2 and not problem.tokens.is_at_most(1):
            return Untimed("small weights have not been timed at 2 to 7 tokens")
    return _up_to(problem, DECODE_TOKENS, "the kernel is for up to {} tokens")


def _captured(problem: Problem) -> str | None:
    reason = "faster only in CUDA graphs, where the host's cost does not count"
    return None if problem.captured else reason


_SAVES_A_LAUNCH = Finding(lambda _: None, portable=True)

# fmt: off
_FINDINGS = {
    # Asked for every site of every rule, before the rule's own question.
    ("any_rewrite", Baseline.INDUCTOR): Finding(lambda _: None, portable=True),
    ("add_rms_norm", Baseline.INDUCTOR): Finding(lambda _: _ALONE, portable=True),
    ("gated_activation", Baseline.INDUCTOR): Finding(_small_launch, portable=True),
    ("gated_rms_norm", Baseline.INDUCTOR): Finding(_small_launch, portable=True),
    ("quantize", Baseline.INDUCTOR): Finding(_quantiser, portable=True),
    ("attention_quant", Baseline.INDUCTOR): Finding(lambda _: None, portable=True),
    ("fused_linear", Baseline.CUBLAS): Finding(_linear, portable=True),
    # The kernel that the linear ops take for 2 to 8 tokens, against their other settings.
    ("few_tokens", Baseline.CUBLAS): Finding(lambda _: None),
    ("linear_layer_norm", Baseline.INDUCTOR): _SAVES_A_LAUNCH,
    ("linear_input_norm", Baseline.INDUCTOR): _SAVES_A_LAUNCH,
    ("linear_activation", Baseline.INDUCTOR): _SAVES_A_LAUNCH,
    ("linear_scale", Baseline.INDUCTOR): _SAVES_A_LAUNCH,
    # A layer for which vLLM has a kernel that beats cuBLAS, which it has only on Blackwell.
    ("skinny_linear", Baseline.VLLM_LAYER): _untimed(
        "vLLM has tuned a kernel for this shape, untimed against ours", portable=True),
    ("router_linear", Baseline.CUBLAS): Finding(_router_linear, portable=True),
    ("quant_matmul", Baseline.CUBLAS): Finding(_quant_matmul_against_cublas),
    ("quant_matmul", Baseline.CUTLASS): Finding(_quant_matmul),
    ("four_bit_matmul", Baseline.INDUCTOR): Finding(_four_bits_against_inductor),
    ("four_bit_matmul", Baseline.MARLIN): Finding(_four_bits_against_marlin),
    ("four_bit_matmul", Baseline.HUMMING): _untimed(
        "Humming is as fast or faster on large layers, and whole models have not been timed"),
    ("four_bit_matmul", Baseline.TINYGEMM): Finding(_four_bits_against_tinygemm),
    ("four_bit_matmul", Baseline.MSLK): _untimed("it has not been timed against MSLK"),
    ("scaled_mm", Baseline.CUTLASS): Finding(_bare_product),
    ("attention", Baseline.INDUCTOR): Finding(_attention),
    ("attention", Baseline.SDPA): Finding(_attention_against_sdpa),
    ("paged_attention", Baseline.FLASH_ATTENTION): Finding(_paged_attention),
    ("mla_attention", Baseline.INDUCTOR): Finding(_mla_attention),
    ("mla_decode", Baseline.VLLM_LAYER): Finding(_mla_decode),
    ("mla_decode", Baseline.FLASH_ATTENTION): Finding(_mla_decode_against_flash),
    ("mla_sparse", Baseline.VLLM_LAYER): Finding(
        lambda _: "vLLM's kernels for sparse attention and top-k are faster"),
    ("lightning_attention", Baseline.VLLM_LAYER): Finding(_lightning),
    ("gated_recurrence", Baseline.INDUCTOR): Finding(_recurrence),
    ("short_conv", Baseline.INDUCTOR): Finding(lambda _: None),
    ("gated_recurrence", Baseline.VLLM_LAYER): Finding(_recurrence),
    ("moe_experts", Baseline.INDUCTOR): Finding(_experts),
    ("moe_experts", Baseline.VLLM_LAYER): Finding(_experts_in_vllm),
    # In larger batches, any kernel waits for memory.
    ("moe_experts", Baseline.FLASHINFER): Finding(lambda problem: _experts_in_vllm(problem, 8)),
    ("four_bit_experts", Baseline.MARLIN): Finding(_four_bit_experts_against_marlin),
    ("four_bit_experts", Baseline.HUMMING): Finding(_four_bit_experts_against_humming),
    ("four_bit_experts", Baseline.VLLM_LAYER): Finding(_four_bit_experts),
    ("moe_route", Baseline.VLLM_LAYER): Finding(
        lambda problem: _up_to(problem, DECODE_TOKENS, "above {} tokens vLLM is as fast")),
    ("norm_moe", Baseline.VLLM_LAYER): Finding(_norm_and_router),
    ("sample", Baseline.INDUCTOR): Finding(
        lambda problem: _up_to(problem, 256, "not known to pay above {} rows"), portable=True),
    # The passes on the decoder layers of a model that vLLM does not compile.
    ("traced_layers", Baseline.VLLM_LAYER): Finding(lambda _: None, portable=True),
    ("moe_align", Baseline.VLLM_LAYER): Finding(
        lambda problem: _up_to(problem, 1024, "above {} choices vLLM's kernel is faster")),
}

# Whether to put an override in place at all, by its name. Its layers and calls are asked above.
_OVERRIDES = {
    Finding(lambda _: None): (
        "rms_norm", "silu_and_mul", "silu_and_mul_with_clamp", "attention", "mla_decode", "moe"),
    Finding(_captured): (
        "add_rms_norm", "rotary_embedding", "paged_cache_write", "latent_cache_write",
        "group_quant", "scaled_mm", "moe_grouped_topk", "moe_align", "moe_sum"),
    Finding(lambda _: "not known to be faster at every size"): (
        "vision_attention", "moe_topk", "top_k_per_row", "repetition_penalties", "hc_head"),
}
# fmt: on
_FINDINGS |= {(x, Baseline.VLLM_OP): found for found, names in _OVERRIDES.items() for x in names}

MEASURED = Measured("Hopper", _SMS, _FINDINGS, large_tiles=True)
