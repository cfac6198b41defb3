"""DeepSeek-V2, DeepSeek-V3.2 and Bailing in vLLM on a GPU, under CUDA graphs."""

import random

import pytest
import torch

from fusion_passes.testing.accuracy import RATIO
from fusion_passes.vllm import releases
from tests.families import DEEPSEEK, tiny_model
from tests.vllm import unported
from tests.vllm.test_on_gpu import (
    LAYERS,
    OPTIONS,
    SIZES,
    assert_as_accurate_as_transformers,
    launch,
)

pytestmark = pytest.mark.gpu
FUSED = {"custom_passes": ["all"]}


def saved_deepseek(folder, **changes):
    model = tiny_model(
        "deepseek_v2", LAYERS, **SIZES | DEEPSEEK | {"num_key_value_heads": 16}, **changes
    )
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("options", "compilation", "changes"),
    [
        ({}, {}, {}),
        ({"attention_backend": "CUSTOM"}, {"custom_ops": ["all"]}, {"q_lora_rank": 256}),
    ],
    ids=["default", "our backend"],
)
def test_deepseek(options, compilation, changes, tmp_path, environment):
    model = saved_deepseek(tmp_path, **changes)
    run = launch(tmp_path, "job", environment, FUSED | compilation, **options)()
    assert_as_accurate_as_transformers(run, model)
    assert f"mla x{3 * LAYERS}" in run.summary and "leaves the write" not in run.log


def test_deepseek_with_an_fp8_cache(tmp_path, environment):
    model = saved_deepseek(tmp_path)
    if releases.installed().startswith("0.26"):  # Its Triton backend errs under the V2 runner.
        environment["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    waits = [
        launch(tmp_path, name, environment, passes, kv_cache_dtype="fp8", attention_backend=name)
        for name, passes in (("TRITON_MLA", {}), ("CUSTOM", FUSED))
    ]
    stock, fused = (wait().error(model) for wait in waits)
    print(f"relative error of log-probabilities: {fused:.5f} fused, {stock:.5f} stock")
    assert fused <= RATIO * stock


def start_sides(folder, environment, stand_ins=(), sides=tuple(unported.SIDES), **options):
    rng = random.Random(0)
    prompts = [rng.choices(range(1, 256), k=rng.choice((2, 15, 60, 200, 300))) for _ in range(40)]
    options = {**OPTIONS, "compilation_config": {"cudagraph_capture_sizes": [1, 4, 32]}, **options}
    new_tokens = [rng.randint(2, 8) for _ in prompts]
    return unported.start_sides(folder, environment, prompts, new_tokens, options, stand_ins, sides)


def against_stock(folder, environment, stand_ins=()):
    runs = start_sides(folder, environment, stand_ins)()
    unported.assert_same_until_they_part(*runs, torch.bfloat16)
    return runs[1]


def assert_sparse_attention_is_fused(run):
    fused, _, skipped = run.summary.partition(";")  # The indexer parts RoPE from the write.
    assert fused.endswith("mla x4") and "such as the indexer" in skipped


def test_sparse_deepseek_on_the_same_keys(tmp_path, environment):
    unported.save_sparse_deepseek(tmp_path)
    assert_sparse_attention_is_fused(against_stock(tmp_path, environment, ["latest_keys"]))


def test_sparse_deepseek_with_its_indexer_and_an_fp8_cache(tmp_path, environment):
    """A last-place difference can change the indexer's choice, or a cached value by 6 to 12%.

    So both runs are judged by their distance from stock vLLM's with a 16-bit cache.
    """
    waits = []
    for dtype, sides in (("auto", ["stock"]), ("fp8", ["stock", "fused"])):
        unported.save_sparse_deepseek(folder := tmp_path / dtype)
        waits.append(
            start_sides(folder, environment, ["indexer_scores"], sides, kv_cache_dtype=dtype)
        )
    (exact,), (stock, ours) = (wait() for wait in waits)
    errors = unported.errors_until_they_part(exact, ours, stock)
    print(f"relative error with an FP8 cache: {errors[0]:.5f} fused, {errors[1]:.5f} stock")
    assert errors[0] <= RATIO * errors[1]
    assert_sparse_attention_is_fused(ours)


@pytest.mark.parametrize(
    "changes",
    [{}, {"linear_silu": True, "use_qk_norm": False, "linear_rope": False, "group_norm_size": 1}],
    ids=["norm and RoPE", "SiLU"],
)
def test_bailing(changes, tmp_path, environment):
    unported.save_bailing(tmp_path, 4, **changes)
    del environment["FUSION_PASSES_FORCE"]
    assert "linear_attention x1" in against_stock(tmp_path, environment).summary.split(";")[0]
