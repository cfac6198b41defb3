"""The ops that torchao's `Int4WeightOnlyConfig` calls.

MSLK's is always a stand-in, and without a GPU so is PyTorch's.
"""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusion_passes.testing import RecordingBackend
from fusion_passes.testing.accuracy import assert_accurate, relative_error
from fusion_patterns.idioms.quant.packing_check import disagreement
from tests.families import VOCABULARY, in_float64, tiny_model
from tests.harness import DEVICE, parameter, randn
from tests.kernels.four_bit_cases import tinygemm_words, words

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
N, K, GROUP = 64, 256, 32


def nibbles(packed):
    shifts = torch.arange(0, 32, 4, device=packed.device)
    return (packed.view(torch.int32)[..., None] >> shifts & 15).flatten(1)


def restored(steps, scales, offsets):
    return (
        (steps.t().unflatten(0, (len(scales), -1)) * scales[:, None].double())
        .add(offsets[:, None])
        .flatten(0, 1)
    )


def int4pack(pairs, inner_k_tiles):
    values = torch.stack([pairs >> 4, pairs & 15], 2).flatten(1).long()
    return tinygemm_words(values).view(len(values) // 8, -1, 32, inner_k_tiles // 2)


def int4pack_mm(x, packed, group, pairs):
    index = torch.arange(8 * packed.numel()).view(-1, x.shape[1])
    places = sum(nibbles(tinygemm_words(index >> s & 15)).flatten() << s for s in range(0, 20, 4))
    values = nibbles(packed).flatten()[places.argsort()].view(index.shape)
    return (x.double() @ restored(values - 8, *pairs.unbind(2))).to(x.dtype)


def rowwise(x, packed, scales, offsets):
    return (x.double() @ restored((nibbles(packed) + 8) % 16 - 8, scales, offsets)).to(x.dtype)


@pytest.fixture(autouse=True)
def stand_ins():
    with (
        torch.library._scoped_library("mslk", "FRAGMENT") as mslk,
        torch.library._scoped_library("aten", "IMPL") as aten,
    ):
        aten.impl("_convert_weight_to_int4pack", int4pack, "CPU")
        aten.impl("_weight_int4pack_mm", int4pack_mm, "CPU")
        for name in ("bf16i4bf16_rowwise", "bf16i4bf16_shuffled", "f8i4bf16_rowwise"):
            mslk.define(f"{name}(Tensor X, Tensor W, Tensor scales, Tensor zeros) -> Tensor")
            mslk.impl(name, rowwise, "CompositeExplicitAutograd")
        yield
    disagreement.cache_clear()


def layer(op, n=N, inner_k_tiles=8):
    """As a function of x, and its weight as [K, N] in float64."""
    values = torch.randint(16, (n, K), device=DEVICE)
    scales, offsets = (randn(K // GROUP, n).abs() + 1) / 64, randn(K // GROUP, n) / 64
    if op != "tinygemm":
        packed = words(values.cpu() ^ 8).view(torch.int8).to(DEVICE)
        stored = [*map(parameter, (packed, scales, offsets))]
        function = getattr(torch.ops.mslk, op)
        return lambda x: function(x, *stored), restored(values - 8, scales, offsets)
    pairs = (values[:, ::2] << 4 | values[:, 1::2]).byte()
    packed = torch._convert_weight_to_int4pack(pairs, inner_k_tiles)
    packed, pairs = parameter(packed), parameter(torch.stack([scales, offsets], 2))
    return (
        lambda x: torch._weight_int4pack_mm(F.pad(x, (0, 0)), packed, GROUP, pairs)[:, :n],
        restored(values - 8, scales, offsets),
    )


def rewritten(function, x, **options):
    backend = RecordingBackend(**options)
    return torch.compile(function, backend=backend, fullgraph=True)(x), backend


@pytest.mark.parametrize("op", ["tinygemm", "bf16i4bf16_rowwise"])
def test_a_gated_pair_is_read_in_place(op):
    (gate, gate_weight), (up, up_weight) = layer(op), layer(op)
    x, gain = randn(3, K), parameter(randn(K))

    def function(x, gate=gate, up=up):
        x = F.rms_norm(x, (K,), gain.to(x.dtype), 1e-6)
        return F.silu(gate(x)) * up(x)

    found, backend = rewritten(function, x)
    exact = function(x.double(), lambda x: x @ gate_weight, lambda x: x @ up_weight)
    assert_accurate(found, function(x), exact)
    (call,) = backend.calls(torch.ops.fusion.quant_matmul.default)
    assert all(call.kwargs[name] for name in ("norm", "activation", "constant_weights"))


@pytest.mark.parametrize(
    ("op", "options", "reason"),
    [
        ("tinygemm", {"inner_k_tiles": 2}, "not packed with inner_k_tiles=8"),
        ("tinygemm", {"n": 24}, "needs a multiple of 16 rows"),
        ("bf16i4bf16_shuffled", {}, "packed for mslk::bf16i4bf16_shuffled"),
        ("f8i4bf16_rowwise", {}, "the activations are quantised too"),
    ],
)
def test_what_is_left_alone(op, options, reason):
    report = rewritten(layer(op, **options)[0], randn(3, K))[1].report
    assert not report.counts and reason in str(report)


def test_narrow_groups_pay_from_eight_tokens():
    function, options = layer("tinygemm")[0], {"force": False, "card": "sm_90"}
    assert "needs groups of 128" in str(rewritten(function, randn(1, K), **options)[1].report)
    assert rewritten(function, randn(8, K), **options)[1].report.counts == {"quant_matmul": 1}


def test_a_changed_packing_is_noticed(monkeypatch):
    monkeypatch.setitem(globals(), "nibbles", lambda w, read=nibbles: read(w).roll(1, 1))
    report = rewritten(layer("bf16i4bf16_rowwise")[0], randn(3, K))[1].report
    assert not report.counts and "gives other results on a random layer" in str(report)


def test_a_model_that_torchao_has_packed():
    ao = pytest.importorskip("torchao.quantization")
    model = tiny_model("qwen3", layers=1, hidden_size=128, intermediate_size=128, head_dim=32)
    exact, ids = in_float64(model), torch.randint(VOCABULARY, (3, 1), device=DEVICE)
    config = ao.Int4WeightOnlyConfig(32, False, int4_packing_format="tile_packed_to_4d")
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        ao.quantize_(model, config)
    found, backend = rewritten(lambda ids: model(ids, use_cache=False).logits, ids)
    unfused, truth = (each(ids, use_cache=False).logits for each in (model, exact))
    # The error is the quantiser's.
    assert relative_error(found, truth) == pytest.approx(relative_error(unfused, truth), rel=0.15)
    assert backend.report.counts["quant_matmul"] == 8, str(backend.report)
    assert "_weight_int4pack_mm" not in backend.after[0].code
