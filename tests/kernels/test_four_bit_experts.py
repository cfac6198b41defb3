import pytest
import torch

from fusion_kernels.moe.four_bit_config import FourBitExpertsConfig, Warps
from fusion_kernels.moe.four_bit_experts import FourBitExperts
from tests.kernels.four_bit_experts_cases import GPT_OSS, choices, mixture
from tests.kernels.helpers import launch

FORMATS = {
    "gptq": ("symmetric", "marlin", 64, torch.bfloat16),
    "awq": ("packed zeros", "marlin", 32, torch.float16),
    "mxfp4": ("mxfp4", "marlin", 32, torch.bfloat16),
    "nvfp4": ("nvfp4", "marlin", 16, torch.bfloat16),
    "gpt-oss": ("mxfp4", "swizzled", 32, torch.bfloat16),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(name):
    options = GPT_OSS if FORMATS[name][0] == "mxfp4" else {}
    layers = mixture((2, 192, 128), *FORMATS[name], bias=name != "gptq", **options)
    given = choices(1, 1, 2, 192, FORMATS[name][3])
    layers.check(FourBitExperts.bind(*given, **layers.arguments).reference(), *given)
    layers.check(FourBitExperts.overload(*given, **layers.arguments), *given)
