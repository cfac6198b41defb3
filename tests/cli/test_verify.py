import pytest
import torch

from fusion_passes.testing import RecordingBackend
from fusion_patterns.rules.add_rms_norm import AddRMSNormFusionPattern
from tests.families import tiny_model

pytestmark = pytest.mark.slow


@pytest.mark.oldest
def test_stored_weights(tmp_path, command):
    tiny_model("llama", layers=3).save_pretrained(tmp_path)
    result = command("verify", tmp_path, "--layers", 1, "--passes", "qk_norm_rope", "--json")
    assert result.code == 0 and result.data["agrees"] and result.data["weights"] == "stored"
    assert result.data["counts"] == {"qk_norm_rope": 2}
    assert all(0 < each["fused"] <= each["allowed"] < 0.1 for each in result.data["errors"])


@pytest.mark.newest
def test_a_mismatch_is_traced_to_its_pass_and_site(config, command, monkeypatch):
    def spoilt(self, rewriter, node, right=AddRMSNormFusionPattern.replacement):
        replaced = right(self, rewriter, node)
        if replaced and "post_attention" in str(node.meta["nn_module_stack"]):
            replaced[node] = rewriter.emit(torch.ops.aten.neg.default, replaced[node])
        return replaced

    monkeypatch.setattr(AddRMSNormFusionPattern, "replacement", spoilt)
    passes = ("--passes", "qk_norm_rope,add_rms_norm", "--force")
    with torch.compiler.config.patch(force_disable_caches=True):  # No other test may find this.
        result = command("verify", config(num_hidden_layers=1), *passes)
    place = "model.layers.0.post_attention_layernorm, modeling_qwen3.py:"
    assert result.code == 1 and f"MISMATCH, from the pass add_rms_norm at {place}" in result.out


def broken(graph):
    raise KeyError("oops")


@pytest.mark.oldest
def test_no_verdict_without_a_test(config, tmp_path, command, monkeypatch):
    monkeypatch.setattr(
        "fusion_passes.backend", lambda *args: RecordingBackend([broken], strict=False)
    )
    result = command("verify", config(num_hidden_layers=1))
    assert result.code == 1 and "FAILED, in broken: the rule raised KeyError('oops')" in result.out
    assert "nothing was tested" in result.out and "agree" not in result.out

    model = tiny_model("llama", layers=1)
    model.model.norm.weight[0] = torch.nan
    model.save_pretrained(tmp_path)
    result = command("verify", tmp_path)
    assert result.code == 2 and "the logits hold NaN or inf" in result.err
