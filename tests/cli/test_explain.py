import json
import os
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from fusion_passes.cli import page
from fusion_passes.cli.groups import Group
from fusion_passes.cli.survey import Entry, Part, Step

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


def test_names_stay_text():
    name = '<script>alert("x")</script><img src=x>'
    steps = [Step(name, name, name, name, [name])]
    text = page.render(name, [name], [Group([0], Part([Entry(*[name] * 5)], steps, steps))])
    parser, tags, words = HTMLParser(), set(), []
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = words.append
    parser.feed(text)
    assert not tags & {"script", "img", "link", "a"} and name in words
