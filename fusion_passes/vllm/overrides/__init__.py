"""Our kernels in place of vLLM's eager layers and ops, for the models that it does not compile.

`compilation_config={"custom_overrides": ["all"]}` calls these functions in each worker.
"""

from fusion_passes.vllm.overrides.switch import Outcome, apply, undo

__all__ = ["Outcome", "apply", "undo"]
