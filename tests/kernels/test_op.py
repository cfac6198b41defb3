"""What all ops have in common: bad input, empty input, and PyTorch's own checks."""

import subprocess
import sys

import pytest
import torch

import fusion_kernels
from tests.harness import DEVICE, indices, randn

ops = torch.ops.fusion


def arguments(name, tokens=3):
    x, q, k = randn(tokens, 16), randn(tokens, 4, 8), randn(tokens, 2, 8)
    rope = {"q": q, "k": k, "cos": randn(tokens, 4), "sin": randn(tokens, 4)}
    cache = {"v": k, "k_cache": randn(1, 2, 5, 8), "v_cache": randn(1, 2, 5, 8)}
    rows, latents = {"latent": x, "k_rope": x[:, :8]}, randn(2, 4, 16)
    queries = {"q": q, "q_rope": q, "cache": latents}
    table = indices([0, 1] * tokens).view(tokens, 2)
    lightning = {"q": q, "k": q, "v": q, "slopes": randn(4).abs(), "state": randn(tokens, 4, 8, 8)}
    gates = {"decay": -randn(tokens, 2).abs(), "beta": randn(tokens, 2)}
    choices = {"ids": table, "weights": randn(tokens, 2)}
    return {
        "rms_norm": {"x": x},
        "router_linear": {"x": x, "weight": randn(4, 16)},
        "moe_route": {"logits": x, "top_k": 2},
        "moe_sum": {"x": k, **choices},
        "moe_experts": {"x": x, **choices, "gate_up": randn(2, 8, 16), "down": randn(2, 16, 4)},
        "four_bit_experts": {
            "x": randn(tokens, 64),
            **choices,
            "packing": "marlin",
            "layers": [randn(1, 4, 4 * n).view(torch.int32) for n in (128, 64)],
            "scales": [randn(1, 2, n, scale=0.02) for n in (128, 64)],
            **{name: [] for name in ("zeros", "factors", "biases")},
        },
        "hc_head": {"x": k, "weight": randn(2, 16), "scale": randn(1), "base": randn(2)},
        "mla_rope": {"q": q, **rows, "cos": rope["cos"], "sin": rope["sin"]},
        "mla_decode": {**queries, "block_table": table, "key_lengths": indices([5] * tokens)},
        "mla_sparse": {**queries, "indices": table},
        "head_linear": {"x": q, "weight": randn(4, 8, 5)},
        "sample": {"logits": x, "noise": x.abs() + 1},
        "top_k_per_row": {"scores": x, "k": 4},
        "lightning_step": lightning,
        "lightning_attention": {**lightning, "slots": indices(range(tokens))},
        "gated_recurrence": {"q": k, "k": k, "v": k, **gates, "state": randn(tokens, 2, 8, 8)},
        "short_conv": {"x": x, "weight": randn(16, 4), "state": randn(tokens, 16, 3)},
        "gated_rms_norm": {"x": x, "gate": x},
        "mean_square": {"x": x},
        "copy_rows": {"x": x},
        "add_rms_norm": {"x": x, "residual": x},
        "gated_activation": {"gate": x},
        "qk_norm_rope": rope,
        "rope_kv_cache": {**rope, **cache, "slots": indices(range(tokens))},
        "fused_linear": {"x": x, "weights": [randn(6, 16)], "biases": []},
        "quantize": {"x": x},
        "norm_quant": {"x": x},
        "activation_quant": {"gate": x},
        "quant_matmul": {
            "x": x,
            "weights": [randn(6, 16).to(torch.int8)],
            "weight_scales": [randn(6, 1)],
            "biases": [],
        },
    }[name]


NAMES = ["add_rms_norm", "gated_activation", "qk_norm_rope", "rope_kv_cache", "fused_linear"]
NAMES += ["quantize", "norm_quant", "activation_quant", "quant_matmul"]
NAMES += ["mla_rope", "mla_decode", "mla_sparse", "head_linear", "top_k_per_row"]
NAMES += ["lightning_step", "lightning_attention", "gated_rms_norm", "mean_square"]
NAMES += ["gated_recurrence", "short_conv", "copy_rows", "sample"]
NAMES += ["rms_norm", "router_linear", "moe_route", "moe_sum", "moe_experts", "hc_head"]
NAMES += ["four_bit_experts"]
BAD = [
    ("add_rms_norm", {"residual": randn(2, 16)}, r"x is \[3, 16\] but residual is \[2, 16\]"),
    ("add_rms_norm", {"weight": randn(8)}, r"weight must have shape \[16\]"),
    ("add_rms_norm", {"x": randn(3, 16).int()}, "x must be bfloat16, .* not torch.int32"),
    ("gated_activation", {"gate": randn(3, 5)}, "even width"),
    ("gated_activation", {"activation": "elu"}, "activation must be one of .* not 'elu'"),
    ("qk_norm_rope", {"k": randn(2, 2, 8)}, "may differ only in their heads"),
    ("qk_norm_rope", {"k": randn(3, 2, 8).half()}, "k is torch.float16"),
    ("qk_norm_rope", {"cos": randn(2, 4), "sin": randn(2, 4)}, "is not for"),
    ("qk_norm_rope", {"rotary_dim": 10}, "rotary_dim must be even and within 8"),
    ("qk_norm_rope", {"q_weight": randn(8)}, 'q_weight is given but norm is "none"'),
    ("qk_norm_rope", {"positions": randn(3)}, "positions must be int32 or int64"),
    ("qk_norm_rope", {"positions": indices([0, 1])}, "are not for"),
    ("qk_norm_rope", {"positions": indices([0] * 3), "mrope_section": [1, 1, 1]}, "adding to 4"),
    ("rope_kv_cache", {"k_cache": randn(1, 5, 2, 8)}, "k_cache must be"),
    ("rope_kv_cache", {"v_cache": randn(1, 2, 4, 8)}, "but v_cache is"),
    ("rope_kv_cache", {"slots": indices([[0] * 3] * 2)}, "are not for"),
    ("rope_kv_cache", {"k_scale": randn(3).float()}, "k_scale must be 1 or 2 float32"),
    ("fused_linear", {"weights": [randn(6, 15)]}, r"a weight must be \[outputs, 16\]"),
    ("fused_linear", {"weights": []}, "takes 1 to 3 weights"),
    ("fused_linear", {"biases": [randn(5)]}, r"bias must have shape \[6\]"),
    ("fused_linear", {"residual": randn(3, 5)}, "residual must be"),
    ("fused_linear", {"weights": [randn(5, 16)], "activation": "silu"}, "a gate needs two equal"),
    ("quantize", {"dtype": torch.float8_e5m2}, "float8_e4m3fn or int8, not to torch.float8_e5m2"),
    ("quantize", {"group": 32}, "group must be 0, 64 or 128, not 32"),
    ("quantize", {"static_scale": randn(1), "group": 64}, "a static scale is used as it is"),
    ("quantize", {"min_scale": 2.0, "max_scale": 1.0}, "no scale lies from 2.0 to 1.0"),
    ("norm_quant", {"scale_ub": randn(3)}, r"scale_ub must be one value, not \[3\]"),
    ("activation_quant", {"row_multiple": 4}, "above 1 with column_major"),
    ("quant_matmul", {"weights": [randn(6, 16)]}, "weights must be float8_e4m3fn or int8"),
    ("quant_matmul", {"weight_scales": [randn(1, 6)]}, "not per tensor, channel or block"),
    ("quant_matmul", {"power_of_two": True}, "options need quantize=True"),
    ("quant_matmul", {"x": randn(3, 16).to(torch.int8)}, "so it needs x_scales"),
    ("mla_rope", {"to_halves": True}, "to_halves needs interleaved"),
    ("mla_decode", {"cache": randn(2, 4, 8)}, r"the cache must be \[blocks, slots, 16\]"),
    ("mla_sparse", {"indices": randn(3, 2)}, "indices must be int32 or int64"),
    ("head_linear", {"weight": randn(4, 5, 8)}, r"the weight must be \[4, 8, n\]"),
    ("top_k_per_row", {"k": 0}, "k must be positive"),
    ("lightning_step", {"state": randn(2, 4, 8, 8)}, "the state has 2 rows for 3 tokens"),
    ("lightning_attention", {"slopes": randn(3)}, "one value for each of 4 heads"),
    ("gated_rms_norm", {"group": 5}, "groups of 5 do not divide 16 columns"),
    ("router_linear", {"norm_weight": randn(16)}, "need norm=True"),
    ("moe_route", {"groups": 3}, "16 experts do not make 3 groups"),
    ("moe_route", {"groups": 8, "top_k": 3}, "within the 2 experts on offer, not 3"),
    ("moe_route", {"scoring": "tanh"}, "scoring must be one of"),
    ("moe_sum", {"ids": indices([[0]] * 3)}, r"ids must be \[3, 2\]"),
    ("moe_experts", {"gate_up": randn(2, 4, 16)}, r"gate_up must be \[2, 8, 16\]"),
    ("four_bit_experts", {"x": randn(3, 128)}, "do not fit each other and x's 128 columns"),
    ("four_bit_experts", {"packing": "swizzled"}, "gate_up is not in packing 'swizzled'"),
    ("four_bit_experts", {"scales": [randn(1, 1, 128)] * 2}, "one scale for a whole row"),
    ("four_bit_experts", {"zeros": [randn(1, 2, 16)] * 2}, "must be eight to an int32"),
    ("four_bit_experts", {"factors": [randn(1)]}, "two or none of the others"),
    ("moe_experts", {"down_scales": randn(2, 1, 1)}, "or float8_e4m3fn with scales"),
    ("hc_head", {"weight": randn(2, 8)}, r"the weight must be \[2, 16\]"),
]


@pytest.mark.parametrize(("name", "change", "message"), BAD)
def test_bad_input_raises(name, change, message):
    getattr(ops, name)(**arguments(name))  # A plan for good input must not let bad input through.
    with pytest.raises(ValueError, match=f"fusion::{name}: .*{message}"):
        getattr(ops, name)(**{**arguments(name), **change})


def test_tensors_on_two_devices_raise():
    other = "cpu" if DEVICE == "cuda" else "meta"
    with pytest.raises(ValueError, match=f"weight is on {other} but x is on {DEVICE}"):
        ops.add_rms_norm(**arguments("add_rms_norm"), weight=torch.ones(16, device=other))


@pytest.mark.parametrize("name", NAMES)
def test_zero_tokens(name):
    results = torch.utils._pytree.tree_leaves(getattr(ops, name)(**arguments(name, tokens=0)))
    assert results and all(result.shape[0] == 0 for result in results)


@pytest.mark.parametrize("name", NAMES)
def test_schemas_and_fake_functions(name):
    checks = ("test_schema", "test_faketensor")
    results = torch.library.opcheck(getattr(ops, name), (), arguments(name), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def test_a_replay_does_not_assume_that_arguments_still_alias():
    x, y = randn(2, 3, 16)
    ops.add_rms_norm(x, x)
    torch.testing.assert_close(ops.add_rms_norm(x, y)[1], x + y)


def test_a_replay_notices_a_misaligned_pointer():
    x = randn(65)
    for part in (x[:64], x[1:]):
        torch.testing.assert_close(ops.add_rms_norm(part, part)[1], 2 * part)


def test_the_pdl_switch_returns_its_old_setting():
    before = fusion_kernels.set_pdl(False)
    assert fusion_kernels.set_pdl(before) is False


@pytest.mark.slow
def test_the_ops_import_without_gluon():
    code = "import sys; sys.modules['triton.experimental.gluon'] = None; import fusion_kernels"
    subprocess.run([sys.executable, "-c", code], check=True)
