"""Running vLLM in a process of its own, and judging it against transformers."""

import functools
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

import fusion_kernels
from fusion_passes.testing.accuracy import relative_error
from tests.families import VOCABULARY, in_float64
from tests.harness import DEVICE

ON_CPU = {
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 16,
    "max_logprobs": VOCABULARY,
}


@dataclass
class Run:
    prompts: list
    results: list
    loaded: list
    counters: dict
    log: str

    @property
    def summary(self):
        (line,) = re.findall(r"fusion-passes: ((?:fused:|no pass).*)", self.log)
        return line

    @property
    def overrides(self):
        (line,) = re.findall(r"fusion-passes: (replaced:.*)", self.log)
        return line

    @property
    def late_kernels(self):
        """Those that vLLM's monitor saw being compiled during a request."""
        return set(re.findall(r"JIT compilation during inference: (\w+)", self.log))

    def logprobs(self):
        return torch.tensor([p for result in self.results for p in result["logprobs"]])

    def rescored_by(self, model):
        """The same log-probabilities from a transformers model, fed the tokens that vLLM chose."""
        scores = []
        for prompt, result in zip(self.prompts, self.results, strict=True):
            ids = torch.tensor([prompt + result["tokens"]], device=DEVICE)
            logits = model(ids).logits[0, len(prompt) - 1 : -1]
            scores.append(logits.double().log_softmax(-1))
            if len(result["logprobs"]) == len(result["tokens"]):
                scores[-1] = scores[-1].gather(1, ids[0, len(prompt) :, None])
        return torch.cat(scores).flatten().cpu()

    def error(self, model):
        return relative_error(self.logprobs(), self.rescored_by(in_float64(model)))


def start(folder, name, environment, prompts, new_tokens, options, **job):
    """Start vLLM on the model in `folder`, and return a function that waits for its `Run`."""
    path = folder / f"{name}.json"
    options = {"model": str(folder), "skip_tokenizer_init": True, **options}
    path.write_text(
        json.dumps({"options": options, "prompts": prompts, "new_tokens": new_tokens, **job})
    )
    with path.with_suffix(".log").open("w") as log:
        command = [sys.executable, "-m", "tests.vllm.engine", path]
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def wait():
        try:
            process.wait(900)
        finally:
            process.kill()
        text = path.with_suffix(".log").read_text()
        assert process.returncode == 0, text[-8000:]
        run = Run(prompts, log=text, **json.loads(path.with_suffix(".out").read_text()))
        if options.get("compilation_config", {}).get("custom_passes"):
            assert "warming up raised" not in text and "vLLM's code raised" not in text
            assert not run.late_kernels & our_kernels() - _may_be_late(environment, options)
        return run

    return wait


@functools.cache
def our_kernels():
    sources = (file.read_text() for file in Path(fusion_kernels.__file__).parent.rglob("*.py"))
    return set(re.findall(r"^def (\w+_kernel)\(", "\n".join(sources), re.MULTILINE))


def _may_be_late(environment, options):
    """Our attention takes prefills only by force or as the backend, and these are not warmed up."""
    is_forced = environment.get("FUSION_PASSES_FORCE") == "1"
    takes_prefills = is_forced or options.get("attention_backend") == "CUSTOM"
    return {"attention_kernel", "equal_ranges_kernel", "top_k_kernel"} if takes_prefills else set()


def summary_for(layers, cache=True, forced=True, attention=True):
    counts = {
        "qk_norm_rope": layers,
        "rope_kv_cache": layers * cache,
        "add_rms_norm": 2 * layers - (not forced),  # No linear layer absorbs the last one.
        "gated_activation": layers,
        "fused_linear": 4 * layers,
        "attention": layers * attention,
    }
    return "fused: " + ", ".join(f"{name} x{count}" for name, count in counts.items() if count)
