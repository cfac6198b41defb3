import json
import os
import subprocess
import sys
from collections import Counter
from html.parser import HTMLParser

import pytest

from fusion_kernels.cards.card import Card
from fusion_kernels.cards.problem import Baseline
from fusion_passes.cli import page
from fusion_passes.cli.explanation import Explanation
from fusion_passes.cli.groups import Group
from fusion_passes.cli.layers import LayerWatch
from fusion_passes.cli.main import parser
from fusion_passes.cli.parts import Entry, Part, Step

LAYER = {"qk_norm_rope": 1, "rope_kv_cache": 1, "add_rms_norm": 2, "gated_activation": 1}
LAYER |= {"fused_linear": 4, "attention": 1}


@pytest.mark.slow
def test_70b_in_a_minute_and_4_gb(config, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    path = config(model_type="llama", vocab_size=128256, **sizes)
    arguments = ["explain", path, "--json", "--html", tmp_path / "page.html"]
    with subprocess.Popen([sys.executable, "-m", "fusion_passes", *arguments], stdout=-1) as child:
        data = json.load(child.stdout)
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0 and usage.ru_utime + usage.ru_stime < 60 and usage.ru_maxrss < 4e6
    first, others, outside = data["groups"]
    assert (first["layers"], first["counts"]) == ([0], LAYER | {"add_rms_norm": 1})
    assert (others["layers"], others["counts"]) == (list(range(1, 80)), LAYER)
    assert outside["counts"] == {"add_rms_norm": 1, "fused_linear": 1}
    assert data["counts"]["fused_linear"] == 321
    assert not others["left"] and others["estimated_launches"] == {"before": 17, "after": 6}
    before, after = (tmp_path / "page.html").read_text().split("<h3>After")
    assert "aten.rsqrt" in before and "aten.rsqrt" not in after and "fusion.fused_linear" in after


@pytest.mark.slow
def test_layers_of_two_kinds_and_a_near_miss(config, command):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    path = config(model_type="qwen3_moe", decoder_sparse_step=2, **experts)
    result = command("explain", path, "--tokens", 65, "--passes", "moe")
    assert result.code == 0 and "Tracing 3 of 5 layers" in result.err
    sparse = result.out.partition("\nLayers 1, 3\n")[2].partition("\n\n")[0]
    assert sparse.startswith("  fused: moe x1\n")
    miss = sparse.partition("skipped moe: above 64 tokens the experts stay with PyTorch\n")[2]
    assert miss.startswith("    moe.py:") and ".sum(dim=1)" in miss


SPARSE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_CACHES = {
    "model_type": "gemma4_text",
    "layer_types": [
        *["sliding_attention"] * 3,
        "full_attention",
        "sliding_attention",
        "full_attention",
    ],
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 0,
}
GRAPH_BREAK = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.fixture
def explain(config, command):
    def run(*arguments, **changes):
        result = command("explain", config(**changes), "--json", *arguments)
        assert result.code == 0, result.err
        return result.data

    return run


def by_layer(data):
    return {n: (g["counts"], g["sites"]) for g in data["groups"] for n in g["layers"] or [None]}


def left_in(group):
    return Counter(each["op"] for each in group["left"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(SHARED_CACHES, marks=pytest.mark.newest, id="shared caches"),
        pytest.param(GRAPH_BREAK | {"num_hidden_layers": 3}, marks=pytest.mark.oldest, id="break"),
    ],
)
def test_layers_that_are_left_out_change_nothing(changes, config, command, monkeypatch):
    few = command("explain", config(**changes), "--json")
    depth = changes["num_hidden_layers"]
    monkeypatch.setattr(LayerWatch, "leave_out_repeats", lambda self: list(range(depth)))
    every = command("explain", config(**changes), "--json")
    assert f"Tracing {depth} of" in every.err and f"Tracing {depth} of" not in few.err
    assert by_layer(few.data) == by_layer(every.data) and few.data["counts"]["attention"] == depth


@pytest.mark.slow
@pytest.mark.oldest
def test_gemma_4_at_its_real_size_and_the_longest_step(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma4_text"}')
    command = [sys.executable, "-m", "fusion_passes", "explain", tmp_path, "--tokens", "131072"]
    with subprocess.Popen(command, stdout=-1, stderr=subprocess.STDOUT, text=True) as child:
        text = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0 and "Tracing 3 of 30 layers" in text and usage.ru_maxrss < 2e6, text
    assert "qk_norm_rope x30" in text and "gives none of the sizes" in text


@pytest.mark.slow
@pytest.mark.oldest
def test_one_rank_on_another_card(explain):
    data = explain("--card", "RTX 4090", "--tp", 2)
    layers = data["groups"][1]
    assert (data["card"], data["tp"]) == ("sm_89", 2) and "attention" not in data["counts"]
    assert left_in(layers) == {"scaled_dot_product_attention": 1, "all_reduce": 2}
    assert any("not on sm_89" in (site["reason"] or "") for site in layers["sites"])


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize(
    ("method", "changes", "hidden", "is_compiled"),
    [("awq", {}, 6, False), ("fp8", {"model_type": "qwen3_moe", **SPARSE}, 5, True)],
)
def test_a_format_that_is_left_alone(method, changes, hidden, is_compiled, explain):
    settings = {"quant_method": method, "modules_to_not_convert": ["down_proj"]}
    data = explain(quantization_config=settings, **changes)
    layers = data["groups"][1]
    assert data["quantisation"] == method and left_in(layers)["quantised_layer"] == hidden
    assert layers["counts"].get("fused_linear", 0) == (method == "awq")
    reasons = [site["reason"] for site in layers["sites"] if site["pass_name"] == "quant_matmul"]
    assert reasons == [f"the {method} weights are left to another library's kernels"] * hidden
    assert any("does not compile" in note for note in data["notes"]) != is_compiled


@pytest.mark.slow
@pytest.mark.oldest
def test_torchao_is_applied(explain, config, command):
    rows = [{"_type": "PerRow", "_version": 1, "_data": {}}] * 2
    kind = {"_type": "Float8DynamicActivationFloat8WeightConfig", "_version": 2}
    kind["_data"] = {"granularity": rows}
    settings = {"quant_method": "torchao", "quant_type": {"default": kind}}
    counts = explain(quantization_config=settings)["counts"]
    assert (counts["quant_matmul"], counts["fused_linear"]) == (20, 1)
    result = command("explain", config(quantization_config=settings), "--card", "A100")
    assert result.code == 2 and "need sm_89 or later, not sm_80" in result.err


@pytest.mark.slow
@pytest.mark.newest
def test_compressed_tensors_with_fp8_products(explain):
    pytest.importorskip("compressed_tensors")
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    group = {"targets": ["Linear"], "weights": weights}
    group["input_activations"] = weights | {"strategy": "token", "dynamic": True}
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    settings |= {"config_groups": {"all": group}, "ignore": ["lm_head"]}
    data = explain(quantization_config=settings | {"use_optimized_inference": True})
    assert (data["counts"]["quant_matmul"], data["counts"]["fused_linear"]) == (35, 1)


ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [12, 10, 10]}
TEXT = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 3, "vocab_size": 96}
VISION_LANGUAGE = {
    "model_type": "qwen3_vl",
    "text_config": TEXT | {"num_key_value_heads": 1, "head_dim": 64, "rope_parameters": ROPE},
    "vision_config": {"depth": 1},
}
BART = {"model_type": "bart", "d_model": 128, "encoder_layers": 1, "decoder_layers": 3}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "kind", "tokens", "attentions", "writes"),
    [
        pytest.param(VISION_LANGUAGE, "multimodal", 1, 3, 3, marks=pytest.mark.newest),
        pytest.param(
            {"model_type": "bert", **TEXT}, "encoder", 128, 3, 0, marks=pytest.mark.oldest
        ),
        pytest.param(BART, "encoder-decoder", 1, 6, 0, marks=pytest.mark.newest),
    ],
)
def test_each_kind_of_model_gets_its_step(
    settings, kind, tokens, attentions, writes, tmp_path, command
):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    data = command("explain", tmp_path, "--json").data
    assert data["step"] == {"kind": kind, "batch": 1, "tokens": tokens}
    assert (data["counts"]["attention"], data["counts"].get("rope_kv_cache", 0)) == (
        attentions,
        writes,
    )
    assert [n for group in data["groups"] for n in group["layers"]] == [0, 1, 2]


@pytest.mark.parametrize(
    ("given", "flags", "force"),
    [
        ("--dtype bfloat16 --tp 2", "--tp 2 --dtype bfloat16", "force=True"),
        ("--dtype float16 --host vllm", "--host vllm --dtype float16", "FUSION_PASSES_FORCE=1"),
    ],
)
def test_the_advice_is_for_what_was_explained(given, flags, force):
    card = Card("sm_75")
    site = Entry("attention", card.loses("any_rewrite", against=Baseline.INDUCTOR), "", "", "")
    explanation = Explanation("", "", "decoder", 1, None, [], [Group([0], Part([site]))])
    text = explanation.answer(parser().parse_args(["explain", "x", *given.split()]), card).text
    assert f"(`fusion-passes tune MODEL {flags}` times it in a decode; {force} fuses" in text


def test_names_stay_text():
    name = '<script>alert("x")</script><img src=x>'
    steps = [Step(name, name, name, name, [name])]
    text = page.render(name, [name], [Group([0], Part([Entry(*[name] * 5)], steps, steps))])
    parser, tags, words = HTMLParser(), set(), []
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = words.append
    parser.feed(text)
    assert not tags & {"script", "img", "link", "a"} and name in words
