"""Unmodified transformers models that torchao has quantised: counts, snapshots and accuracy."""

import copy
from pathlib import Path

import pytest
import torch

import fusion_passes
from fusion_passes.testing import RecordingBackend, assert_snapshot, snapshot
from fusion_passes.testing.accuracy import assert_accurate, relative_error
from tests.families import VOCABULARY, in_float64, run_steps, tiny_model
from tests.harness import DEVICE, randn

pytest.importorskip("torchao")
from tests.passes.torchao_configs import CONFIGS, quantize

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", CONFIGS)
def test_a_decode_step(name):
    model = tiny_model("qwen3", layers=1, head_dim=16)
    exact, backend = in_float64(model), RecordingBackend()
    quantize(model, name)
    # Token 0 has a row of zeros, of which torchao's float8 makes NaN.
    ids = torch.randint(1, VOCABULARY, (24, 1), device=DEVICE)
    compiled = torch.compile(model, backend=backend, dynamic=False, fullgraph=True)
    fused, unfused, truth = (
        run_steps(forward, owner, ids, (1,))
        for forward, owner in ((compiled, model), (model, model), (exact, exact))
    )
    # The error is the quantiser's. A smaller one would mean that we had skipped it.
    assert relative_error(fused, truth) == pytest.approx(relative_error(unfused, truth), rel=0.15)
    counts, is_whole = backend.report.counts, name != "float8 per tensor"
    assert counts["quant_matmul"] == 5 or not is_whole, str(backend.report)
    assert not backend.report.skipped or not is_whole, str(backend.report)
    assert not any(op in backend.after[0].code for op in ("scaled_mm", "_int_mm", "woq_int8"))
    path = Path(__file__).with_name("snapshots") / f"torchao_{name.replace(' ', '_')}.txt"
    assert_snapshot(path, snapshot(backend.after[0].graph))


@pytest.mark.parametrize("name", ["float8", "int8 weights"])
def test_through_inductors_code_generation(name):
    model = tiny_model("qwen3", layers=1).model.layers[0].mlp
    x, backend = randn(24, 64), fusion_passes.backend(force=True)
    exact = copy.deepcopy(model).double()(x.double())
    quantize(model, name)
    errors = [relative_error(f(x), exact) for f in (torch.compile(model, backend=backend), model)]
    assert errors[0] == pytest.approx(errors[1], rel=0.15)
    assert backend.report.counts["quant_matmul"] == 2


@pytest.mark.oldest
@pytest.mark.parametrize("group", [32, 0])
def test_four_bits_with_a_byte_for_each(group):
    from torchao import quantization as ao

    model, backend = tiny_model("qwen3", layers=1).model.layers[0].mlp, RecordingBackend()
    granularity = ao.PerGroup(group) if group else ao.PerAxis(0)
    mapping = ao.MappingType.ASYMMETRIC if group else ao.MappingType.SYMMETRIC
    exact, x = copy.deepcopy(model).double(), randn(3, 64)
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, granularity, mapping))
    for weight, quantised in zip(exact.parameters(), model.parameters(), strict=True):
        values = quantised.qdata.unflatten(1, (quantised.scale.shape[1], -1)).double()
        values = (values - quantised.zero_point[..., None]) * quantised.scale[..., None]
        weight.copy_(values.flatten(1))
    assert_accurate(torch.compile(model, backend=backend)(x), model(x), exact(x.double()))
    assert backend.report.counts["quant_matmul"] == 2, str(backend.report)
