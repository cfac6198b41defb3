"""The raise stage: rules that turn each spelling of a small idiom into its canonical op."""

from fusion_patterns.base import GraphPattern
from fusion_patterns.idioms.gate import GateIdiom
from fusion_patterns.idioms.matmul import MatmulIdiom, PaddedMatmulIdiom
from fusion_patterns.idioms.rms_norm import RMSNormIdiom
from fusion_patterns.idioms.rope import RopeIdiom
from fusion_patterns.idioms.vllm_ops import VllmGate, VllmNorm, VllmRope


def idiom_rules() -> list[GraphPattern]:
    return [
        RMSNormIdiom(),
        RopeIdiom(),
        GateIdiom(),
        MatmulIdiom(),
        PaddedMatmulIdiom(),
        VllmNorm(),
        VllmRope(),
        VllmGate(),
    ]
