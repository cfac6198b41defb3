import importlib
import os
from contextlib import nullcontext
from unittest import mock

import torch

importlib.import_module("vllm.v1.worker.cpu.shm")  # It stubs out streams, events and pinning.

from cpu_host_graphs import Graphs  # noqa: E402
from vllm.distributed.device_communicators import base_device_communicator  # noqa: E402
from vllm.v1.worker import gpu_worker, worker_base  # noqa: E402
from vllm.v1.worker.cpu import buffer_utils  # noqa: E402

from tests.vllm.stand_ins import choose_experts_as_on_hopper  # noqa: E402

buffer_utils.is_uva_available = lambda: True
torch.cuda.get_device_capability = lambda *args, **kwargs: (9, 0)
torch.accelerator.reset_peak_memory_stats = torch.accelerator.empty_host_cache = lambda *args: None


def record_snapshots(path):
    from fusion_passes.pipeline import Pipeline
    from fusion_passes.testing import snapshot

    def rewrite_and_record(self, graph, rewrite=Pipeline.rewrite):
        report = rewrite(self, graph)
        with open(path, "a") as file:
            file.write(snapshot(graph) + "---\n")
        return report

    Pipeline.rewrite = rewrite_and_record


class Communicator(base_device_communicator.DeviceCommunicatorBase):
    def all_reduce(self, tensor):
        """Into a new tensor, as on CUDA and as the op's schema promises to Inductor."""
        return super().all_reduce(tensor.clone())


class Worker(gpu_worker.Worker):
    graphs = None

    def init_device(self):
        if path := os.environ.get("FUSION_TEST_SNAPSHOTS"):
            record_snapshots(path)
        if self.model_config.use_mla:  # It has no prefill kernel here, so prompts must be short.
            latent = importlib.import_module("vllm.model_executor.layers.attention.mla_attention")
            latent.get_mla_prefill_backend = lambda *args, **kwargs: mock.MagicMock()
        if self.model_config.is_moe:
            choose_experts_as_on_hopper()
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        home = (
            "cpu.model_runner" if getattr(self, "use_v2_model_runner", True) else "cpu_model_runner"
        )
        runner = importlib.import_module(f"vllm.v1.worker.{home}").CPUModelRunner
        self.model_runner = runner(self.vllm_config, self.device)
        self.model_runner._dummy_sampler_run = lambda *args, **kwargs: None  # Not interpretable.

    def determine_available_memory(self):
        self.model_runner.warming_up_model()  # This is what compiles.
        return 2**22 * (4 if self.model_config.is_hybrid else 1)

    def initialize_from_config(self, *args, **kwargs):
        super().initialize_from_config(*args, **kwargs)
        if sizes := os.environ.get("FUSION_TEST_CAPTURES"):
            self.graphs = Graphs(self, [int(size) for size in sizes.split()])

    def execute_model(self, scheduled, *args, **kwargs):
        with self.graphs.replay(scheduled) if self.graphs and scheduled else nullcontext():
            return super().execute_model(scheduled, *args, **kwargs)

    def compile_or_warm_up_model(self):
        if self.graphs:
            self.graphs.capture()
        return worker_base.CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, *args, **kwargs):
        return nullcontext()

    _scoped_allocator_max_split = _maybe_get_memory_pool_context
