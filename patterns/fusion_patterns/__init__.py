"""Pattern classes: what to find in a graph, when that is valid, and what replaces it."""

from fusion_patterns.engine.step import FusionPattern
from fusion_patterns.rules.qk_norm_rope import QKNormRopeFusionPattern

__all__ = ["FusionPattern", "QKNormRopeFusionPattern"]
