"""What an engine needs in place of a checkpoint, a library or a GPU."""

import contextlib
import functools
import importlib
import itertools
import sys
import zlib
from unittest import mock

import torch
import torch.nn.functional as F


def random_weights():
    """For `load_format="dummy"`, whose own weights are too small to show a mistake."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    def load_weights(loader, model, *args, **kwargs):
        for name, parameter in model.named_parameters():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            drawn = torch.randn(
                parameter.shape, generator=generator, device="cpu", dtype=torch.float32
            )
            is_gain = parameter.dim() == 1
            parameter.data.copy_(1 + 0.3 * drawn if is_gain else drawn / parameter.shape[-1] ** 0.5)

    DummyModelLoader.load_weights = load_weights


def one_launch_setting():
    """A hybrid model's prefill would compile over 100 for its kernels, to choose the fastest."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda tuner, arguments: prune(tuner, arguments)[:1]


def sleep_on_a_shared_gpu():
    """vLLM asserts that more memory is free after its sleep, but other engines may take it."""
    from vllm.v1.worker.gpu_worker import Worker

    unchanged = mock.patch.object(torch.accelerator, "get_memory_info", lambda *_: (0, 0))
    Worker.sleep = unchanged(Worker.sleep)


def choose_experts_as_on_hopper():
    """vLLM's own choice, with FlashInfer installed. No kernel of it can run on the CPU."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.platforms import current_platform

    answers = {
        "is_cuda": lambda: True,
        "is_cuda_alike": lambda: True,
        "is_out_of_tree": lambda: False,
        "is_device_capability": lambda wanted: wanted in (90, (9, 0)),
        "is_device_capability_family": lambda wanted: wanted == 90,
        "has_device_capability": lambda least: least <= (90 if isinstance(least, int) else (9, 0)),
    }
    for name, check in (
        ("flashinfer_cutlass_moe", "has_flashinfer_cutlass_fused_moe"),
        ("flashinfer_cutedsl_sm90_moe", "has_flashinfer_cutedsl_moe_bf16"),
        ("triton_moe", None),  # Like the others, it must be imported while this is the CPU.
    ):
        with contextlib.suppress(ModuleNotFoundError):
            module = importlib.import_module(f"{method.__package__}.experts.{name}")
            if check is not None:
                setattr(module, check, lambda: True)

    def select(*args, theirs=method.select_unquantized_moe_backend, **kwargs):
        with mock.patch.multiple(current_platform, **answers):
            return theirs(*args, **kwargs)

    method.select_unquantized_moe_backend = select


def indexer_scores():
    """DeepSeek-V3.2 scores its keys with DeepGEMM. Where that is absent, PyTorch does it."""
    from vllm.model_executor.layers import sparse_attn_indexer as indexer

    def scores(q, k, scales, weights):
        products = torch.einsum("...thd,...nd->...thn", q.float(), k.float()).relu()
        return (products * weights[..., None]).sum(-2) * scales[..., None, :]

    def of_prefills(q, k, weights, *bounds, **options):
        return scores(q[0], *k, weights)

    def of_decodes(q, cache, weights, lengths, table, plan, max_model_len, **options):
        (_, page, _, _), size = cache.shape, q[0].shape[-1]
        blocks = cache.flatten(1)[table[: len(q[0])].long()]  # All values, then all scales.
        k = blocks[..., : page * size].reshape(len(blocks), -1, size).view(torch.float8_e4m3fn)
        scales = blocks[..., page * size :].reshape(len(blocks), -1).view(torch.float32)
        found = scores(q[0], k, scales, weights.view(q[0].shape[:-1]))
        return found.flatten(0, 1)[:, :max_model_len].contiguous()

    if not indexer.has_deep_gemm():
        indexer.has_deep_gemm = lambda: True
        indexer.fp8_fp4_mqa_logits, indexer.fp8_fp4_paged_mqa_logits = of_prefills, of_decodes


def latest_keys():
    """DeepSeek-V3.2's indexer takes the latest keys, so that no rounding changes its choice."""
    from vllm.model_executor.layers import sparse_attn_indexer as indexer

    def places(weights, keys):
        return torch.arange(keys, device=weights.device).float().repeat(len(weights), 1)

    indexer.has_deep_gemm = lambda: True
    indexer.fp8_fp4_mqa_logits = lambda q, k, weights, *_, **__: places(weights, len(k[0]))
    indexer.fp8_fp4_paged_mqa_logits = lambda q, cache, weights, *_, max_model_len, **__: places(
        weights, max_model_len
    )


def qwen3_5_as_on_cuda():
    """The classes that vLLM takes on CUDA and does not compile, with their fused Triton kernels."""
    from vllm import ModelRegistry
    from vllm.models.qwen3_5.nvidia import model

    for name in ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"):
        ModelRegistry.register_model(name, getattr(model, name))

    class Attention(model.Qwen3NextAttention):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.use_fused_qk_norm_rope_gate = self.supports_fused_qk_norm_rope_gate

    model.Qwen3NextAttention = Attention


def gated_delta_rule():
    """A prefill's convolution and recurrence, on vLLM's state. Its kernels need a GPU."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn

    def one_token(layer, qkv, b, a, past, state):
        window = torch.cat((past, qkv[:, None]), 1)
        past.copy_(window[:, 1:])
        mixed = F.silu((window.float() * layer.conv1d.weight[:, 0].float()).sum(1))
        q, k, v = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim])
        q, k = (x.view(layer.num_k_heads, -1) for x in (q, k))
        q, k = (x * torch.rsqrt(x.square().sum(1, keepdim=True) + 1e-6) for x in (q, k))
        q, k = (x.repeat_interleave(len(state) // len(x), 0)[:, None] for x in (q, k))
        decay = torch.exp(-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias))
        kept = state.float() * decay[:, None, None]  # [heads, values, keys]
        change = (v.view(len(state), -1) - (kept * k).sum(2)) * b.float().sigmoid()[:, None]
        state.copy_(kept := kept + change[..., None] * k)
        return (kept * q).sum(2) * layer.head_k_dim**-0.5

    @functools.wraps(gdn.QwenGatedDeltaNetAttention._forward_core)
    def core(layer, mixed_qkv, b, a, core_attn_out):
        core_attn_out.zero_()
        if (batch := (get_forward_context().attn_metadata or {}).get(layer.prefix)) is None:
            return
        assert batch.num_prefills, "decodes take our kernels"
        pasts, states = layer.kv_cache[:2]
        pasts = pasts if gdn.is_conv_state_dim_first() else pasts.transpose(1, 2)
        bounds = itertools.pairwise(batch.non_spec_query_start_loc.tolist())
        for request, (first, end) in enumerate(bounds):
            slot = int(batch.non_spec_state_indices_tensor[request])
            if batch.has_initial_state is not None and not batch.has_initial_state[request]:
                pasts[slot], states[slot] = 0, 0
            for t in range(first, end):
                given = mixed_qkv[t], b[t], a[t], pasts[slot], states[slot]
                core_attn_out[t] = one_token(layer, *given)

    gdn.QwenGatedDeltaNetAttention._forward_core = core


def mamba2_prefills():
    """vLLM's convolution for the CPU. Its scan runs in Triton's interpreter."""
    import triton.language as tl
    from vllm.model_executor.layers.mamba import mamba_mixer2
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d

    def update(*args, theirs=mamba_mixer2.causal_conv1d_update, **kwargs):
        batches = mamba_mixer2.get_forward_context().attn_metadata.values()
        assert any(getattr(x, "num_prefills", 0) for x in batches), "decodes take our kernels"
        return theirs(*args, **kwargs)

    mamba_mixer2.causal_conv1d_fn = causal_conv1d.causal_conv1d_fn_cpu
    mamba_mixer2.causal_conv1d_update = update
    one_launch_setting()
    for name, module in list(sys.modules.items()):  # The interpreter knows `tl.exp` only by name.
        if name.startswith("vllm.model_executor.layers.mamba.ops") and "fast_exp" in vars(module):
            module.fast_exp = lambda x: tl.exp(x)
