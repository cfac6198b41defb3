import pytest
import torch

from fusion_kernels.moe.four_bit_config import FourBitExpertsConfig, Warps
from fusion_kernels.moe.four_bit_experts import FourBitExperts
from fusion_kernels.runtime.op import set_pdl
from tests.harness import indices, randn
from tests.kernels.four_bit_experts_cases import GPT_OSS, choices, mixture
from tests.kernels.helpers import launch

BF16, FP16 = torch.bfloat16, torch.float16
FORMATS = {
    "gptq": ("symmetric", "marlin", 128, BF16),
    "awq": ("packed zeros", "marlin", 32, FP16),
    "mxfp4": ("mxfp4", "marlin", 32, BF16),
    "nvfp4": ("nvfp4", "marlin", 16, FP16),
    "humming awq": ("packed zeros", "humming", 32, BF16),
    "humming nvfp4": ("nvfp4", "humming", 16, BF16),
    "humming signs": ("signs", "humming", 32, FP16),
    "gpt-oss": ("mxfp4", "swizzled", 32, BF16),
}


def of_format(name, sizes, **options):
    gate = GPT_OSS if FORMATS[name][0] == "mxfp4" else {}
    return mixture(sizes, *FORMATS[name], bias=name != "gptq", **gate, **options)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(name):
    sizes = (
        (2, 256, 256) if name == "gptq" else (2, 320, 192) if name == "gpt-oss" else (2, 192, 64)
    )
    layers, given = of_format(name, sizes), choices(1, 1, 2, sizes[1], FORMATS[name][3])
    given[1].fill_(1)
    layers.check(FourBitExperts.bind(*given, **layers.arguments).reference(), *given)
    layers.check(FourBitExperts.overload(*given, **layers.arguments), *given)


@pytest.mark.parametrize("name", ["awq", "gpt-oss"])
def test_full_and_idle_experts_and_padding(name):
    """Expert 0 needs two blocks, nobody chooses expert 1, and the last token is padding."""
    layers = of_format(name, (3, 64, 64))
    layers.arguments["scales"][0].view(torch.uint8)[1] = 255  # NaN
    x, _, weights = choices(10, 2, 3, 128, FORMATS[name][3])
    x, ids = x[:, ::2], indices([[0, 2], [2, 0], [0, 3], *[[0, -1]] * 6, [-1, -1]])
    x[-1] = torch.nan
    found = FourBitExperts.overload(x, ids, weights, **layers.arguments)
    layers.check(found, x, ids, weights)
    assert not found[-1].any()
    table = ids.t().contiguous().t()[2:3]
    alone = FourBitExperts.overload(x[2:3], table, weights[2:3], **layers.arguments)
    layers.check(alone, x[2:3], table, weights[2:3])


def test_a_long_row_with_extreme_scales():
    """Enough steps for the loop, and then a round in which one warp has none."""
    layers = mixture((1, 832, 64), "mxfp4", "swizzled", 32, spread=20, interleaved=True)
    config = FourBitExpertsConfig(Warps(32, 2), Warps(64, 1), is_sorted=False)
    given = randn(1, 832), indices([[0]]), randn(1, 1)
    layers.check(launch(FourBitExperts, config, *given, **layers.arguments), *given)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_real_sizes_give_the_same_bits_at_every_run(name):
    sizes = (8, 2880, 1472) if name == "gpt-oss" else (8, 2048, 768)
    layers = of_format(name, sizes)
    for tokens in (1, 5, 64):
        given = choices(tokens, 4, 8, sizes[1], FORMATS[name][3])
        given[0].div_(8)
        first, *others = (FourBitExperts.overload(*given, **layers.arguments) for _ in range(20))
        layers.check(first, *given)
        before = set_pdl(False)
        others.append(FourBitExperts.overload(*given, **layers.arguments))
        set_pdl(before)
        assert all(torch.equal(first, each) for each in others)
