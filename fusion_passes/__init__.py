"""Graph rewrites for LLM inference: `torch.compile(model, backend="fusion_passes")`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusion_passes.compile.backend import backend, default_backend
    from fusion_passes.compile.dry_run import explain
    from fusion_passes.generate.hook import DecodeLoop
    from fusion_passes.generate.install import accelerate, report_of, restore
    from fusion_passes.pipeline import Pipeline, QKNormRopeFusionPass
    from fusion_passes.report import Report, Skip
    from fusion_patterns import FusionPattern, QKNormRopeFusionPattern, Refusal, Rule

__all__ = [
    "DecodeLoop",
    "FusionPattern",
    "Pipeline",
    "QKNormRopeFusionPass",
    "QKNormRopeFusionPattern",
    "Refusal",
    "Report",
    "Rule",
    "Skip",
    "accelerate",
    "backend",
    "default_backend",
    "explain",
    "report_of",
    "restore",
]

# vLLM imports this package in every process, whether or not anyone asked for a pass. So nothing is
# loaded before it is used.
_HOMES = {
    "DecodeLoop": "fusion_passes.generate.hook",
    "FusionPattern": "fusion_patterns",
    "Pipeline": "fusion_passes.pipeline",
    "QKNormRopeFusionPass": "fusion_passes.pipeline",
    "QKNormRopeFusionPattern": "fusion_patterns",
    "Report": "fusion_passes.report",
    "Refusal": "fusion_patterns",
    "Rule": "fusion_patterns",
    "Skip": "fusion_passes.report",
    "accelerate": "fusion_passes.generate.install",
    "backend": "fusion_passes.compile.backend",
    "default_backend": "fusion_passes.compile.backend",
    "explain": "fusion_passes.compile.dry_run",
    "report_of": "fusion_passes.generate.install",
    "restore": "fusion_passes.generate.install",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
