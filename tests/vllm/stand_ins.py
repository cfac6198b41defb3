"""What an engine needs in place of a checkpoint, a library or a GPU."""

import contextlib
import importlib
import zlib
from unittest import mock

import torch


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
