import pytest
import torch
import torch.nn.functional as F

from tests.harness import check, randn
from tests.patterns.spellings import norm, unit, wide

FUSED = torch.ops.fusion.add_rms_norm.default
SPELLINGS = {
    "llama": norm,
    "gemma": lambda x, w: (unit(x) * (1 + wide(w))).to(x.dtype),
    "olmo": lambda x, w: (w * unit(x)).to(x.dtype),
    "functional": lambda x, w: F.rms_norm(x, (40,), w, 1e-6),
    "by keyword": lambda x, w: F.rms_norm(x, normalized_shape=[40], eps=1e-6, weight=w),
    "bias": lambda x, w: norm(x, w) + w,
    "square root": lambda x, w: x / (1e-6 + (x * x).sum(-1, keepdim=True) / 40).sqrt() * w,
    "weight first": lambda x, w: (x * w) * (x.square().mean(dim=2, keepdim=True) + 1e-6) ** -0.5,
}


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings(spelling):
    def function(x, residual, weight):
        return spelling(total := x + residual, weight), total

    backend = check(function, *randn(2, 2, 3, 40), randn(40))
    assert backend.report.counts == {"add_rms_norm": 1}
    assert not backend.calls(torch.ops.aten.mul.Tensor)


def test_each_site_keeps_its_own_epsilon():
    def function(x, residual, weight):
        return [norm(x + residual * i, weight, eps) for i, eps in enumerate((1e-5, 1e-6, 3e-7), 2)]

    backend = check(function, *randn(2, 3, 40, scale=1e-4), randn(40), dynamic=True)
    assert [call.kwargs.get("eps", 1e-6) for call in backend.calls(FUSED)] == [1e-5, 1e-6, 3e-7]


def test_a_sum_in_float32_is_kept_in_the_inputs_dtype():
    def function(x, residual, weight):
        total = wide(x) + wide(residual)
        return weight * unit(total).to(x.dtype), total.to(x.dtype)

    backend = check(function, *randn(2, 3, 40), randn(40))
    assert [node.op for node in backend.calls(FUSED)[0].args] == ["placeholder"] * 2


def test_a_float32_weight_gives_a_float32_result():
    inputs = *randn(2, 3, 40), randn(40, dtype=torch.float32)
    backend = check(lambda x, r, w: w * unit(wide(x) + wide(r)), *inputs)
    assert backend.calls(FUSED)[0].kwargs["out_dtype"] == torch.float32


def test_a_full_size_factor_is_not_a_weight():
    backend = check(lambda x, r, w: norm(x + r, w), *randn(3, 3, 40))
    assert "weight" not in backend.calls(FUSED)[0].kwargs


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6),
        lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6),
        lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6),
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6),
        lambda x: x.flip(0) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: F.layer_norm(x, (8,)),
    ],
    ids=["other axis", "sum", "fourth power", "no keepdim", "other tensor", "layer norm"],
)
def test_look_alikes_are_left_alone(function):
    backend = check(
        lambda x, residual: function(x + residual), *randn(2, 8, 8, dtype=torch.float32)
    )
    assert not backend.report.counts


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, v: norm(x + v, v), "the add before the norm broadcasts"),
        (lambda x, v: norm(x + x, v, v[0].abs()), "the norm's epsilon is a tensor, not a constant"),
        (
            lambda x, v: norm(x[None, None, None] + x[None, None, None], v),
            "fusion::add_rms_norm: x must have 1 to 4 dimensions, not 5",
        ),
    ],
)
def test_near_misses(function, reason):
    backend = check(function, randn(3, 40), randn(40))
    assert (backend.report.counts, backend.reasons) == ({}, {("add_rms_norm", reason)})
