"""Mixtures of experts in vLLM on a GPU, with the passes and with every override, against stock."""

import pytest

from fusion_passes.testing.accuracy import RATIO
from tests.families import DEEPSEEK, tiny_model
from tests.vllm.runs import start
from tests.vllm.test_on_gpu import OPTIONS, SIZES, requests

pytestmark = pytest.mark.gpu
_EXPERTS = {"moe_intermediate_size": 256, "num_experts_per_tok": 4, "norm_topk_prob": True}
MODELS = {  # The first layer is dense.
    "qwen3_moe": {**_EXPERTS, "num_experts": 16, "mlp_only_layers": [0]},
    "deepseek_v3": {
        **_EXPERTS, **DEEPSEEK, "num_key_value_heads": 16, "q_lora_rank": 256,
        "first_k_dense_replace": 1, "n_routed_experts": 16, "n_group": 4, "topk_group": 2,
        "topk_method": "noaux_tc", "scoring_func": "sigmoid",
    },
}  # fmt: skip
PASSES, FORCED = {"custom_passes": ["all"]}, {"custom_overrides": ["all"]}


def beside_stock(family, folder, environment, compilations, **options):
    """A near tie sends a token to other experts, so each run is judged by its error in all."""
    model = tiny_model(family, 3, **SIZES | MODELS[family])
    model.save_pretrained(folder)
    waits = []
    for index, compilation in enumerate([{}, *compilations]):
        variables = {**environment, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        variables["FUSION_PASSES_FORCE"] = str(int(compilation is FORCED))
        sizes = {} if options.get("enforce_eager") else {"cudagraph_capture_sizes": [1, 8, 32, 64]}
        chosen = {**OPTIONS, **options, "compilation_config": sizes | compilation}
        chosen["kv_cache_memory_bytes"] = 2**27
        waits.append(start(folder, str(index), variables, *(x[:100] for x in requests()), chosen))
    stock, *others = (wait() for wait in waits)
    theirs = stock.error(model)
    for run in others:
        error = run.error(model)
        print(f"relative error of log-probabilities: {error:.5f} ours, {theirs:.5f} stock")
        assert error <= RATIO * theirs
    return others


@pytest.mark.parametrize("family", MODELS)
def test_compiled(family, tmp_path, environment):
    fused, forced = beside_stock(family, tmp_path, environment, [PASSES, FORCED])
    print(fused.summary, forced.overrides, sep="\n")
    assert "moe x6" in fused.summary and "moe x4" in forced.overrides


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_moe", {"quantization": "fp8", "moe_backend": "triton"}), ("deepseek_v3", {})],
    ids=["qwen3_moe in FP8", "deepseek_v3"],
)
def test_eager(family, options, tmp_path, environment):
    (forced,) = beside_stock(family, tmp_path, environment, [FORCED], enforce_eager=True, **options)
    print(forced.overrides)
    attention = "mla_decode x3" if family == "deepseek_v3" else "attention x3"
    replaced = forced.overrides.partition(";")[0]
    assert all(name in replaced for name in ("rms_norm", "scaled_mm", "moe x4", attention))


def test_the_default_overrides_under_cuda_graphs(tmp_path, environment):
    uncompiled = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", **FORCED}
    (run,) = beside_stock("qwen3_moe", tmp_path, environment, [uncompiled])
    print(run.overrides)
    assert "moe x4" in run.overrides and "in CUDA graphs also: " in run.overrides
