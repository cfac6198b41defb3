"""Quantising a model with torchao, with or without a GPU."""

from unittest import mock

from torchao import quantization as ao
from torchao.kernel import intmm

import tests.patterns.quant_spellings  # noqa: F401  It gives the CPU a `_scaled_mm` by rows.

# On some CPUs torchao shifts x to uint8 and corrects the product. A GPU never gets that graph.
intmm._cpu_is_vnni_supported = lambda: False

CONFIGS = {
    "float8": lambda **more: ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=ao.PerRow(), **more
    ),
    "float8 per tensor": ao.Float8DynamicActivationFloat8WeightConfig,
    "float8 weights": ao.Float8WeightOnlyConfig,
    "int8": ao.Int8DynamicActivationInt8WeightConfig,
    "int8 weights": ao.Int8WeightOnlyConfig,
}


def quantize(model, name):
    with mock.patch("torchao.quantization.quant_api._check_hardware_support"):
        ao.quantize_(model, CONFIGS[name](set_inductor_config=False))
