"""Timing the steps of an engine that runs in this process."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from fusion_passes.timing import Timing

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The worker is then in reach, to put events around it.
}


def randomise_weights(telling: bool = False) -> None:
    """vLLM's dummy weights are so small that all tokens might choose the same experts.

    With `telling`, a wrong kernel for attention or for quantised weights shows in the logits.
    """
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    def load_weights(loader: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        torch.manual_seed(0)
        for name, weight in model.named_parameters():
            if weight.itemsize < 2 or not weight.is_floating_point() or weight.dim() == 0:
                weight.data.copy_(torch.rand_like(weight, dtype=torch.float16))
                continue
            deviation = (0.02 if telling else 1) if "embed" in name else weight.shape[-1] ** -0.5
            weight.data.normal_(weight.dim() == 1, deviation)
        for module in model.modules() if telling else ():
            vary_quantised(dict(module.named_parameters(recurse=False)))

    DummyModelLoader.load_weights = load_weights


def vary_quantised(parameters: dict[str, torch.Tensor]) -> None:
    """Give a layer steps of every value, and positive scales that make its weights about 0.02."""
    scales = {name: x for name, x in parameters.items() if "scale" in name}
    spread = 0.0
    for name, x in parameters.items():
        if name in scales or x.dim() < 2 or "g_idx" in name:
            continue
        if not x.is_floating_point():
            x.data.view(torch.uint8).random_(256)
            spread = 74.0 if x.dtype == torch.int8 else 4.0
        elif x.itemsize == 1:
            x.data.copy_(torch.randn_like(x, dtype=torch.float16))
            spread = 1.0
    for name, x in scales.items() if spread else ():
        size = 0.05 if "input" in name else 0.02 / spread
        if x.dtype == torch.uint8:  # The exponents of MXFP4.
            x.data.random_(119, 121)
            continue
        # NVFP4 has scales in FP8 under one for the tensor, by which one format divides.
        size = 1.0 if x.itemsize == 1 else 1 / size if "global" in name else size
        x.data.copy_(size * (0.5 + torch.rand_like(x, dtype=torch.float32)))


def generator(llm: Any, vocabulary: int = 1000) -> Callable[[int, int, int], None]:
    from vllm import SamplingParams

    def generate(batch: int, length: int, new_tokens: int) -> None:
        prompts = [
            {"prompt_token_ids": ids} for ids in torch.randint(vocabulary, (batch, length)).tolist()
        ]
        sampling = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        llm.generate(prompts, sampling, use_tqdm=False)

    return generate


class StepTimer:
    """Notes when each of a worker's steps starts, and on request how long the GPU takes over it."""

    def __init__(self, worker: Any) -> None:
        self.steps: list[tuple[int, float, Any, Any]] = []
        self.head_start = 0
        execute, sample = worker.execute_model, worker.sample_tokens

        def execute_model(scheduled: Any) -> Any:
            events = [
                torch.cuda.Event(enable_timing=True) for _ in range(2 * bool(self.head_start))
            ]
            self.steps.append((scheduled.total_num_scheduled_tokens, time.perf_counter(), *events))  # type: ignore[arg-type]
            if events:  # While the GPU spins, the host queues the whole step.
                torch.cuda._sleep(self.head_start)
                events[0].record()
            return execute(scheduled)

        def sample_tokens(*args: Any) -> Any:
            result = sample(*args)
            if self.head_start:
                self.steps[-1][3].record()
            return result

        worker.execute_model, worker.sample_tokens = execute_model, sample_tokens

    def start(self, head_start: int = 0) -> None:
        self.steps, self.head_start = [], head_start

    def gpu_time(self, tokens: int) -> Timing:
        torch.cuda.synchronize()
        return Timing.of([1000 * s[2].elapsed_time(s[3]) for s in self.steps if s[0] == tokens])

    def wall_time(self, tokens: int) -> Timing:
        return Timing.of_host(self.wall_samples(tokens))

    def wall_samples(self, tokens: int) -> list[float]:
        pairs = [(a, b) for a, b in pairwise(self.steps) if a[0] == b[0] == tokens]
        return [1e6 * (b[1] - a[1]) for a, b in pairs]
