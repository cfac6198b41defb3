"""Random mixtures of 4-bit experts in each packing, with their weights in float64."""

from typing import NamedTuple

import torch

from fusion_kernels.moe.experts import MoeExperts
from fusion_passes.testing.accuracy import assert_accurate
from tests.harness import DEVICE, randn
from tests.kernels import four_bit_cases

GPT_OSS = {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0, "interleaved": True}
_NAMES = {
    "layers": "weights", "scales": "weight_scales", "zeros": "weight_zeros",
    "factors": "weight_factors", "biases": "biases",
}  # fmt: skip


def swizzled(words, scales):
    """From plain rows, index by index. The scales are padded with NaN."""
    nibbles = (words[..., None] >> torch.arange(0, 32, 4, device=DEVICE) & 15).flatten(1).cpu()
    rows, columns = nibbles.shape
    r, c = torch.meshgrid(torch.arange(rows // 4), torch.arange(columns), indexing="ij")
    n = r // 4 * 16 + r % 4 * 2 + c // 32 % 2
    k = c // 64 * 64 + c // 8 % 4 * 2 + c // 2 % 4 * 16 + c % 2
    first, second, third, last = (nibbles[n + 8 * (i % 2), k + 8 * (i // 2)] for i in range(4))
    halves = last // 8 << 14 | last % 2 << 13 | last // 2 % 4 << 10
    for shift, each in ((0, first), (3, second), (6, third)):
        halves |= (each // 8 << 15 | each % 8 << 6) >> shift
    padded = torch.full((rows + -rows % 256, (columns + -columns % 128) // 32), 255).byte()
    padded[:rows, : columns // 32] = scales.view(torch.uint8)
    r, c = torch.meshgrid(
        *map(torch.arange, (len(padded) // 32, 32 * padded.shape[1])), indexing="ij"
    )
    n = r // 8 * 256 + r % 8 * 16 + c // 32 % 2 * 128 + c // 4 % 8 + c % 2 * 8
    return halves.short().view(torch.uint8).to(DEVICE), padded[n, c // 64 * 2 + c // 2 % 2].to(
        DEVICE
    )


def _stored(layer, packing):
    found = {
        ours: layer.arguments[name][0] for ours, name in _NAMES.items() if name in layer.arguments
    }
    if packing == "swizzled":
        found["layers"], found["scales"] = swizzled(found["layers"], found["scales"])
        return found
    found["layers"] = found["layers"].view(-1, 2 * len(layer.weight))
    return {name: x.t() if name in ("scales", "zeros") else x for name, x in found.items()}


def _stacked(tensors):
    return torch.stack([x.contiguous().view(torch.uint8) for x in tensors]).view(tensors[0].dtype)


class Mixture(NamedTuple):
    arguments: dict
    """Of `four_bit_experts`, from `packing` on."""
    plain: dict
    """The same of `moe_experts`, in float64."""

    def exact(self, x, ids, weights, dtype=torch.float64):
        plain = {k: v.to(dtype) if torch.is_tensor(v) else v for k, v in self.plain.items()}
        return MoeExperts.bind(x.to(dtype), ids, weights, **plain).reference()

    def check(self, found, x, ids, weights):
        assert_accurate(found, self.exact(x, ids, weights, x.dtype), self.exact(x, ids, weights))


def mixture(sizes, kind, packing, group, dtype=torch.bfloat16, bias=False, spread=1, **gate):
    experts, hidden, inner = sizes
    arguments, plain = {"packing": packing, **{name: [] for name in _NAMES}, **gate}, dict(gate)
    for name, shape in (("gate_up", (2 * inner, hidden)), ("down", (hidden, inner))):
        given = kind, "rows" if packing == "swizzled" else packing, group, dtype, spread
        layers = [four_bit_cases.layer(*shape, *given) for _ in range(experts)]
        stored = [_stored(layer, packing) for layer in layers]
        for role in stored[0].keys() - (set() if bias else {"biases"}):
            arguments[role].append(_stacked([each[role] for each in stored]))
        arguments[f"{name}_signs"] = kind == "signs"
        plain[name] = torch.stack([layer.weight for layer in layers])
        plain[f"{name}_bias"] = torch.stack([layer.bias for layer in layers]) if bias else None
    return Mixture(arguments, plain)


def choices(tokens, top_k, experts, hidden, dtype=torch.bfloat16):
    ids = torch.rand(tokens, experts, device=DEVICE).topk(top_k).indices.int()
    return randn(tokens, hidden, dtype=dtype), ids, torch.rand(tokens, top_k, device=DEVICE)
