"""One small call of every op."""

import torch

from tests.harness import DEVICE, indices, randn
from tests.kernels.test_op import NAMES, arguments


def every_call():
    """The arguments of each op, by its name."""
    calls = {name: arguments(name) for name in NAMES}
    torch.manual_seed(0)  # Otherwise each new op would change the inputs of those below.
    q, k, cache, x = randn(3, 4, 16), randn(3, 2, 16), randn(2, 2, 4, 16), randn(3, 16)
    slots, starts, seen = indices([0, 5, 2]), indices([0, 3]), randn(1, 1, 3, 3) > -1
    dense = {"q": q[None], "k": k.transpose(0, 1)[None], "v": k.transpose(0, 1)[None]}
    pages = {"k_cache": cache, "v_cache": cache * 2}
    paged = {"q": q, **pages, "block_table": indices([[1, 0]]), "key_lengths": indices([6])}
    paged["query_starts"] = starts
    latents = {"latent_cache": randn(1, 1, 8, 16), "rope_cache": randn(1, 1, 8, 8), "slots": slots}
    latent = {"q": q[None], "q_rope": q[None], "latent": x[None, None], "k_rope": x[None, None]}
    table = {"table": randn(6, 16), "positions": slots}
    masks = {"prompt_mask": x > 0, "output_mask": x > 1}
    return calls | {
        "attention": {**dense, "mask": seen},
        "attention_quant": {**dense, "static_scale": torch.ones(1, device=DEVICE)},
        "mask_ranges": {"mask": seen},
        "varlen_attention": {"q": q, "k": k, "v": k, "query_starts": starts, "key_starts": starts},
        "paged_attention": paged,
        "paged_attention_into": {"out": torch.zeros_like(q), **paged},
        "write_kv_cache": {"k": k, "v": k, **pages, "slots": slots},
        "mla_attention": latent,
        "mla_rope_cache": {**arguments("mla_rope"), **latents},
        "mla_write_cache": {"latent": x, "k_rope": x, "cache": randn(2, 4, 32), "slots": slots},
        "head_linear_into": {"out": randn(3, 4, 5), **arguments("head_linear")},
        "moe_align": {"ids": indices([[0, 1]] * 3), "experts": 2, "block_size": 4},
        "rope_in_place": {"q": q, "k": k, **table},
        "repetition_penalties": {"logits": x.float(), **masks, "penalties": randn(3).float() + 4},
    }


def copied(arguments):
    """Without shared storage, for an op to write to."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
