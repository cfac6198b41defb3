import importlib.util

import pytest

from fusion_passes.cli.launches import GENERATED
from tools import checkpoints, models

pytestmark = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")
MIXTURE = {"model_type": "qwen3_moe", "num_hidden_layers": 3, "mlp_only_layers": [0]}
MIXTURE |= {"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128}
MIXTURE |= {"num_attention_heads": 32, "num_key_value_heads": 4}
MIXTURE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


@pytest.mark.slow
def test_graphs_and_takeovers_of_a_mixture(config, command):
    result = command("explain", config(**MIXTURE), "--host", "vllm", "--card", "H100", "--json")
    assert result.code == 0, result.err
    dense, sparse, _ = result.data["groups"]
    both = {"qk_norm_rope": 1, "rope_kv_cache": 1, "attention": 1}
    assert (dense["layers"], sparse["layers"], result.data["host"]) == ([0], [1, 2], "vllm")
    assert dense["counts"] == both | {"add_rms_norm": 1, "gated_activation": 1, "fused_linear": 4}
    assert sparse["counts"] == both | {"add_rms_norm": 2, "fused_linear": 2, "moe": 3}
    assert [each["module"] for each in sparse["taken"]] == ["self_attn.attn", *["mlp.experts"] * 3]


@pytest.mark.slow
@pytest.mark.newest
def test_a_model_that_vllm_does_not_compile(tmp_path, command):
    models.for_vllm(models.config("qwen3.5-4b", 4))[0].save_pretrained(tmp_path)
    result = command("explain", tmp_path, "--host", "vllm", "--card", "H100", "--json")
    assert result.code == 0, result.err
    first, mixers, attention, _ = result.data["groups"]
    assert (first["layers"], mixers["layers"], attention["layers"]) == ([0], [1, 2], [3])
    assert (mixers["counts"]["fused_linear"], attention["counts"]["rope_kv_cache"]) == (4, 1)
    assert [each["module"] for each in attention["taken"]] == ["self_attn.attn"]
    assert not attention["left"] and {x["op"] for x in mixers["left"]} <= {GENERATED}


@pytest.mark.slow
@pytest.mark.newest
def test_sites_and_takeovers_are_filed_where_they_belong(config, command):
    """vLLM takes Llama from transformers, and with FP8 its own passes rewrite the norms."""
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "num_hidden_layers": 1}
    path = config(model_type="llama", quantization_config=fp8, **sizes)
    options = "--host", "vllm", "--card", "H100", "--passes", "attention,add_rms_norm", "--json"
    layer, rest = command("explain", path, *options).data["groups"]
    left = {each["op"] for each in layer["left"]}
    assert layer["taken"] and "unified_attention_with_output" not in left
    assert "unified_kv_cache_update" in left and not rest["sites"]


@pytest.mark.slow
@pytest.mark.newest
def test_layers_and_experts_that_humming_packs(tmp_path, command):
    checkpoints.configure(settings := models.config("qwen3-30b-a3b", 1), "NVFP4")
    models.for_vllm(settings)[0].save_pretrained(tmp_path)
    result = command("explain", tmp_path, "--host", "vllm", "--card", "H100", "--force", "--json")
    assert result.code == 0, result.err
    assert "HummingIndexedExperts for experts, HummingNvFp4" in " ".join(result.data["notes"])
    counts = result.data["groups"][0]["counts"]
    assert (counts["quant_matmul"], counts["moe"]) == (2, 3)


@pytest.mark.slow
@pytest.mark.newest
def test_a_product_that_we_do_not_read_has_its_reason(tmp_path, command):
    checkpoints.configure(settings := models.config("qwen3-8b", 1), "NVFP4")
    models.for_vllm(settings)[0].save_pretrained(tmp_path)
    result = command("explain", tmp_path, "--host", "vllm", "--card", "B200")
    assert "quant_matmul x4: the weights are packed for FlashInfer" in result.out


def test_only_nvidias_cards(config, command):
    result = command("explain", config(), "--host", "vllm", "--card", "gfx942")
    assert result.code == 2 and "only for NVIDIA's cards, not gfx942" in result.err
