"""The process in which `fusion-passes bench` or `tune` times one vLLM engine."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from fusion_passes.vllm.timing import ENVIRONMENT, StepTimer, generator, randomise_weights

_STEPS = 16


def limit_cache(requests: int) -> dict[str, Any]:
    """The engine options for a KV cache of so many requests, instead of nearly the whole card."""
    from vllm.v1.executor.abstract import Executor

    def available(executor: Any, compile_model: Any = Executor.determine_available_memory) -> Any:
        compile_model(executor)
        older = getattr(executor, "get_kv_cache_specs", None)
        (layers,) = (older or executor.get_kv_cache_layer_configs)()
        request = sum(each.max_memory_usage_bytes(executor.vllm_config) for each in layers.values())
        # vLLM keeps one block back, and pads the groups of layers of a hybrid model.
        return [min(2 * (requests + 1) * request, int(0.9 * torch.cuda.mem_get_info()[0]))]

    Executor.determine_available_memory = available
    return {"kv_cache_memory_bytes": 2**30, "gpu_memory_utilization": 0.01}  # Nothing is profiled.


class Engine:
    """One with random weights, in this process. `telling` is that of `randomise_weights`."""

    def __init__(
        self,
        given: dict[str, Any],
        passes: list[str],
        batches: list[int],
        context: int,
        telling: bool = False,
    ) -> None:
        os.environ.update(ENVIRONMENT)
        from vllm import LLM

        randomise_weights(telling)
        # Requests start one after another if their prompts do not fit into one step.
        self._context, self._new_tokens = context, _STEPS + batches[-1] * context // 8192
        length = context + self._new_tokens + 1
        compilation = {"custom_passes": passes, "cudagraph_capture_sizes": batches}
        self.llm = LLM(
            **given, load_format="dummy", skip_tokenizer_init=True, enable_prefix_caching=False,
            max_model_len=length, max_num_seqs=batches[-1], max_num_batched_tokens=8192,
            compilation_config=compilation, **limit_cache(batches[-1]),
        )  # fmt: skip
        (self._timer,) = self.llm.collective_rpc(lambda worker: StepTimer(worker))

    def step_time(self, batch: int) -> float:
        generate = generator(self.llm, self.llm.model_config.get_vocab_size())
        generate(batch, self._context, 3)
        self._timer.start(head_start=16_000_000)
        generate(batch, self._context, self._new_tokens)
        us = self._timer.gpu_time(batch).us
        self._timer.start()
        return us


def measure(given: dict[str, Any], passes: list[str], batches: list[int], context: int) -> Any:
    return [*map(Engine(given, passes, batches, context).step_time, batches)]


if __name__ == "__main__":
    *arguments, path = json.loads(sys.argv[1])
    Path(path).write_text(json.dumps(measure(*arguments)))
    os._exit(0)  # An engine's threads would keep the process.
