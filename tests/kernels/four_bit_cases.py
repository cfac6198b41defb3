"""Random 4-bit layers in each packing, with the weights that they stand for in float64.

The packers follow each layout's description index by index, and share nothing with the product's.
"""

from typing import NamedTuple

import torch

from fusion_kernels.runtime.op import FP8
from tests.harness import DEVICE

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
E0M3 = torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 0, -1, -2, -3, -4, -5, -6, -7]).double()


def words(nibbles):
    """Eight of the last axis to an int32, the first in its lowest bits."""
    return (nibbles.unflatten(-1, (-1, 8)).long() << torch.arange(0, 32, 4)).sum(-1).int()


def machete_words(nibbles):
    (rows, columns), place = nibbles.shape, torch.arange(nibbles.numel())
    bit, tile = [place >> i & 1 for i in range(7)], place >> 10
    n = 16 * (tile % (rows // 16)) + 8 * bit[0] + (place >> 7 & 7)
    k = 8 * bit[1] + bit[2] + 16 * bit[3] + 32 * bit[4] + 2 * bit[5] + 4 * bit[6]
    return words(nibbles[n, k + 64 * (tile // (rows // 16))]).view(rows, columns // 8)


def marlin_words(nibbles):
    rows, columns = nibbles.shape
    r, c, b = torch.meshgrid(*map(torch.arange, (columns // 16, 2 * rows, 8)), indexing="ij")
    lane = c % 128 // 4
    k = 16 * r + 2 * (lane % 4) + 8 * (b & 1) + (b >> 2)
    n = 64 * (c // 128) + 16 * (c % 4) + lane // 4 + 8 * (b >> 1 & 1)
    return words(nibbles[n, k]).view(rows, columns // 8)


def tinygemm_words(nibbles):
    rows, columns = nibbles.shape
    sizes = rows // 8, columns // 128, 32, 4, 8
    down, across, lane, word, b = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    k = 128 * across + 32 * word + 8 * (b % 4) + 2 * (lane % 4) + b // 4
    return words(nibbles[8 * down + lane // 4, k]).view(rows, columns // 8)


def marlin_rows(values, kind):
    """Marlin's order of what each row has one of."""
    p = torch.arange(len(values))
    if kind == "row":
        return values[p // 32 * 32 + p % 32 // 8 * 2 + p % 8 // 2 * 8 + p % 2]
    j = {"group": range(8), "byte": (0, 2, 1, 3, 4, 6, 5, 7), "zero": (0, 2, 4, 6, 1, 3, 5, 7)}
    return values[p // 64 * 64 + p % 64 // 8 + 8 * torch.tensor(j[kind])[p % 8]]


PACKERS = {"rows": words, "machete": machete_words, "marlin": marlin_words}
PACKERS |= {"humming": marlin_words, "tinygemm": tinygemm_words}


class Layer(NamedTuple):
    arguments: dict
    """Of `quant_matmul`."""
    weight: torch.Tensor
    bias: torch.Tensor


def layer(n, k, kind, packing="rows", group=128, dtype=torch.bfloat16, spread=1):
    """`kind` names the values. The scales' exponents differ by up to `spread` either way."""
    nibbles, grid = torch.randint(16, (n, k)), (n, k // (group or k))
    powers = 2.0 ** torch.randint(-spread, spread + 1, grid)
    scales = ((torch.rand(grid) + 0.5) * powers / 32).to(dtype)
    zeros, bias = torch.randint(16, grid), torch.randn(n).to(dtype)
    is_marlin, more = packing == "marlin", {"weight_type": "uint4"}
    values, exact, offsets = nibbles.double(), scales.double(), torch.zeros(grid)

    def ordered(values, kind):
        if packing == "humming":
            return marlin_rows(values, "row" if kind == "row" else "group")
        return marlin_rows(values, kind) if is_marlin else values

    def wide(values):
        return values.double().repeat_interleave(group or k, 1)

    if kind == "symmetric":
        values, more["weight_zero"] = values - 8, 8.0
    elif kind == "signed":
        values, more["weight_type"] = (values + 8) % 16 - 8, "int4"
        scales, exact = -scales, -exact
    elif kind == "signs":
        values, more["weight_type"] = E0M3[nibbles], "float4_e0m3"
    elif kind == "offsets":
        offsets = -scales * zeros.to(dtype)
        more["weight_offsets"] = [offsets.t().contiguous().t()]
    elif kind == "zeros":
        values, more["weight_zeros"] = values - wide(zeros), [ordered(zeros, "zero").to(torch.int8)]
    elif kind == "bytes":
        steps = torch.randint(-128, 128, (n, k), dtype=torch.int8)
        values, more["weight_type"] = steps - wide(zeros), "int8"
        more["weight_zeros"] = [zeros.to(torch.int8)]
    elif kind == "packed zeros":
        values, more["weight_zeros"] = values - wide(zeros), [words(ordered(zeros, "zero").t()).t()]
    elif kind == "mxfp4":
        exact = powers.double() / 16
        scales = (exact.log2() + 127).to(torch.uint8)
    elif kind == "nvfp4":
        scales, factor = ((torch.rand(grid) + 0.5) * powers).to(FP8), torch.rand(1) / 16 + 0.01
        exact, scales = scales.double() * factor.double(), scales.view(torch.uint8)
        if is_marlin:
            scales = ((scales.view(FP8).half() * 128).view(torch.int16) >> 7).to(torch.uint8)
            factor = factor * 2.0 ** (7 if dtype == torch.float16 else 119)
        more["weight_factors"] = [factor]
    if kind.endswith("fp4"):
        values, more["weight_type"] = E2M1[nibbles], "float4_e2m1"
    scales = ordered(scales, "row" if grid[1] == 1 else "byte" if scales.itemsize == 1 else "group")
    scales = scales if packing == "rows" else scales.t().contiguous().t()
    scales = scales.view({"nvfp4": FP8, "mxfp4": torch.float8_e8m0fnu}.get(kind, dtype))
    more |= {"weights": [steps if kind == "bytes" else PACKERS[packing](nibbles)]}
    more |= {"weight_scales": [scales]}
    more |= {"biases": [ordered(bias, "row")], "packing": packing}
    more = {k: [t.to(DEVICE) for t in v] if isinstance(v, list) else v for k, v in more.items()}
    return Layer(more, (values * wide(exact) + wide(offsets)).to(DEVICE), bias.to(DEVICE))


def joined(layers):
    """The arguments for siblings."""
    return {
        name: [each.arguments[name][0] for each in layers] if isinstance(first, list) else first
        for name, first in layers[0].arguments.items()
    }
