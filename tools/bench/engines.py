"""The vLLM engines that are timed, and what `LLM` is told for each."""

import os
import tempfile
from dataclasses import dataclass
from typing import Any

from fusion_passes.vllm.timing import ENVIRONMENT
from tools import checkpoints, models
from tools.bench import sharing

PROMPT = 128
_ALL_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_SMALL_BATCHES = (1, 4, 8, 16, 32, 64)


def engine_options(
    name: str, implementation: str, stored: str = "", layers: int | None = None
) -> dict[str, Any]:
    """`implementation` is "ours", "Marlin" for vLLM without Machete, or a name for its default."""
    os.environ.update(ENVIRONMENT)
    if implementation == "Marlin":
        os.environ["VLLM_DISABLED_KERNELS"] = "MacheteLinearKernel"
    config, options = models.for_vllm(models.config(name, layers))
    options |= checkpoints.configure(config, stored) if stored else {}
    config.save_pretrained(folder := tempfile.mkdtemp(dir=os.environ["TMPDIR"]))
    return {
        **options,
        "model": folder,
        "load_format": "dummy",
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "max_model_len": 8448,
        "max_num_seqs": 256,
        "enable_prefix_caching": False,
        "compilation_config": {"custom_passes": ["all"] if implementation == "ours" else []},
    }


@dataclass(frozen=True)
class Engine:
    model: str
    stored: str = ""
    """One of the formats in `checkpoints`, or nothing for bfloat16."""
    batches: tuple[int, ...] = (1, 8, 32)
    prompt: int = PROMPT
    prefill: int = 1024
    layers: int | None = None
    drafts: int = 0
    """Speculative tokens, from the model's own layer for predicting several."""
    is_compiled: bool = True
    is_cold: bool = False
    """Whether it starts with an empty Triton cache, instead of the one that jobs share."""
    sides: tuple[str, ...] = ("default", "ours")

    @property
    def name(self) -> str:
        drafts = f"with {self.drafts} drafts" * bool(self.drafts)
        parts = self.model, self.stored, drafts, "uncompiled" * (not self.is_compiled)
        return " ".join(filter(None, parts))

    def __str__(self) -> str:
        return self.name + f" at {self.prompt}" * (self.prompt != PROMPT) + ","

    @property
    def step_tokens(self) -> int:
        """The most in one step."""
        return max(2 * self.prefill, self.prompt)

    @property
    def new_tokens(self) -> int:
        """Enough for a request to outlast a timing."""
        return 96 * (1 + self.drafts)

    @property
    def cache_bytes(self) -> int:
        """For the largest batch or a full step of prefills, with room for vLLM's padding."""
        request = models.request_bytes(self.model, self.prompt + self.new_tokens, self.layers)
        prefills = models.request_bytes(self.model, 2 * self.step_tokens, self.layers)
        return max(request * (max(self.batches) + 2) * (1 + self.drafts), prefills)

    @property
    def gigabytes(self) -> float:
        """With the process's own needs, and a step's."""
        size = 0.27 if self.stored in checkpoints.FOUR_BIT else 0.5 if self.stored else 1
        is_opaque = self.stored == "MXFP4 experts"  # Once loaded, those are no parameters.
        weights = sharing.gigabytes(self.model, self.layers, size) + 11 * is_opaque
        return weights + self.cache_bytes / 1e9 + 1.7 + self.step_tokens / 4096

    def options(self, implementation: str) -> dict[str, Any]:
        options = engine_options(self.model, implementation, self.stored, self.layers)
        compilation = options["compilation_config"]
        compilation["cudagraph_capture_sizes"] = [x * (1 + self.drafts) for x in self.batches]
        if not self.is_compiled:
            compilation |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        if self.drafts:
            options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": self.drafts}
        return options | {
            "max_model_len": max(self.prompt + self.new_tokens, self.prefill) + 16,
            "max_num_seqs": max(self.batches),
            "max_num_batched_tokens": self.step_tokens,
            "kv_cache_memory_bytes": self.cache_bytes,
            "gpu_memory_utilization": 0.001,  # So much must be free. It limits nothing.
        }


_LARGE = (1, 8, 32, 64, 128, 256)
ENGINES = [
    Engine("qwen3-8b", batches=_ALL_BATCHES, is_cold=True),
    Engine("qwen3-0.6b", batches=_LARGE, sides=("default", "default again", "ours")),
    Engine("llama-3.2-1b", batches=_LARGE),
    *(Engine(name, batches=_SMALL_BATCHES) for name in ("llama-3.2-3b", "qwen3-14b")),
    Engine("qwen3-8b", "FP8", (1, 8, 32, 64)),
    Engine("qwen3-8b", "block FP8", _LARGE),
    Engine("qwen3-0.6b", "FP8", _LARGE),
    Engine("llama-3.2-1b", "W8A8 INT8", _LARGE),
    Engine("qwen3-8b", "AWQ", _SMALL_BATCHES, sides=("default", "Marlin", "ours")),
    Engine("qwen3-32b", "GPTQ"),
    Engine("qwen3.5-4b"),
    Engine("qwen3.5-4b", batches=(1, 8), drafts=3),
    Engine("qwen3.5-27b", "W4A16", (1, 8)),
    Engine("nemotron-h-8b"),
    Engine("gpt-oss-20b", "MXFP4 experts", layers=24),
    Engine("qwen3-30b-a3b", "GPTQ", layers=48),
    *(Engine(name, batches=_LARGE) for name in ("deepseek-v2-lite", "qwen3-30b-a3b")),
    Engine("qwen3-8b", is_compiled=False, is_cold=True),
    Engine("qwen3.5-4b", is_compiled=False),
    *(
        Engine(name, batches=(1, 8), prompt=8192, prefill=4096)
        for name in (*models.HEADLINE, "deepseek-v2-lite", "qwen3-30b-a3b")
    ),
]
