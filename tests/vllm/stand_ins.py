"""What an engine needs for the models that transformers cannot write a checkpoint of."""

import zlib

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
