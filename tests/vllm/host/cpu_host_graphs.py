"""What stands in for full CUDA graphs of decode batches, which the CPU cannot capture.

A CUDA graph keeps the kernels that ran in its capture. Here a decode batch of a captured size runs
the `forward` methods that modules had then, and is told again that it is being captured.
"""

import contextlib
from unittest import mock

import torch
from vllm.config import CUDAGraphMode


def _capturing(answer):
    return mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: answer)


class Graphs:
    def __init__(self, worker, sizes):
        self.worker, self.sizes, self.forwards = worker, sizes, {}
        compilation = worker.vllm_config.compilation_config
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        compilation.cudagraph_capture_sizes = sizes

    def capture(self):
        self.worker.vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        for size in self.sizes:
            for captures in (False, True):
                with _capturing(captures):
                    self.worker.model_runner._dummy_run(size, uniform_decode=True)
        modules = self.worker.get_model().modules()
        self.forwards = {each: each.forward for each in modules if "forward" in vars(each)}

    @contextlib.contextmanager
    def replay(self, scheduled):
        counts = list(scheduled.num_scheduled_tokens.values())
        with contextlib.ExitStack() as stack:
            if set(counts) == {1} and len(counts) in self.sizes:
                print(f"replaying the graph for {len(counts)} tokens", flush=True)
                stack.enter_context(_capturing(True))
                for module, forward in self.forwards.items():
                    stack.enter_context(mock.patch.dict(vars(module), forward=forward))
            yield
