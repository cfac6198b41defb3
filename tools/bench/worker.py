"""vLLM's worker, for a server whose layers share weights."""

from typing import Any

from vllm.v1.worker import gpu_worker

from tools.bench import sharing


class Worker(gpu_worker.Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sharing.share_dummy_weights()
