import re

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from torch._dynamo.utils import counters
from transformers import CompileConfig, PreTrainedTokenizerFast, pipeline

import fusion_passes
from fusion_passes.testing import RecordingBackend
from tests.families import VOCABULARY, tiny_model
from tests.harness import DEVICE


def generate(model, **options):
    ids = torch.arange(1, 7, device=DEVICE)[None] % VOCABULARY
    return model.generate(ids, max_new_tokens=12, do_sample=False, **options).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("through", ["generate", "pipeline"])
def test_the_manuals_settings_compile_the_decode_step(through, pytestconfig):
    model, backend = tiny_model("llama", layers=1, dtype=torch.float32), RecordingBackend()
    words = Tokenizer(WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)

    def run():
        if through == "generate":
            return generate(model)
        writer = pipeline("text-generation", model, tokenizer=tokenizer, device=DEVICE)
        return writer("1 2 3 4", max_new_tokens=8, do_sample=False)

    expected, page = run(), (pytestconfig.rootpath / "docs/generate.md").read_text()
    line = re.search(r"^model\.generation_config.*?^\)", page, re.S | re.M)[0]
    exec(line, {"model": model, "CompileConfig": CompileConfig})
    config = model.generation_config.compile_config
    assert config.backend == "fusion_passes"
    config.backend, config.mode, config._compile_all_devices = backend, "default", True
    assert run() == expected
    assert backend.report.counts["rope_kv_cache"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.gpu)])
def test_generate_with_a_static_cache_keeps_its_cuda_graphs(dynamic):
    model = tiny_model("qwen3", dtype=torch.float32)
    backend = fusion_passes.backend(force=True)
    config = CompileConfig(backend=backend, mode="reduce-overhead", dynamic=dynamic)
    config._compile_all_devices = True  # Otherwise transformers does not compile on the CPU.
    counters.clear()
    assert generate(model, cache_implementation="static", compile_config=config) == generate(model)
    assert backend.report.counts["rope_kv_cache"] == 2
    if DEVICE == "cuda":
        assert counters["inductor"]["cudagraph_skips"] == 0
        assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_the_named_backend_fuses_by_default_on_a_gpu(mode):
    model, before = tiny_model("qwen3"), fusion_passes.default_backend.report.counts.copy()
    config = CompileConfig(backend="fusion_passes", mode=mode)
    counters.clear()
    tokens = generate(model, cache_implementation="static", compile_config=config)
    assert tokens[0][:8] == generate(model)[0][:8]
    counts = fusion_passes.default_backend.report.counts - before
    assert (counts["rope_kv_cache"], counts["fused_linear"]) == (2, 9)
    assert counters["inductor"]["cudagraph_skips"] == 0
