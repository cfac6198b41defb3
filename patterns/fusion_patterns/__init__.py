"""Pattern classes: what to find in a graph, when that is valid, and what replaces it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusion_patterns.engine.rewriter import Refusal
    from fusion_patterns.engine.traced import FusionPattern
    from fusion_patterns.rule import Rule
    from fusion_patterns.rules.qk_norm_rope import QKNormRopeFusionPattern

__all__ = ["FusionPattern", "QKNormRopeFusionPattern", "Refusal", "Rule"]

# Loaded on use, so that the names of the passes can be read without PyTorch.
_HOMES = {
    "FusionPattern": "engine.traced",
    "QKNormRopeFusionPattern": "rules.qk_norm_rope",
    "Refusal": "engine.rewriter",
    "Rule": "rule",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
