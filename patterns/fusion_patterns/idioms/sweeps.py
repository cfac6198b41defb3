"""The raise stage: rules that turn each spelling of a small idiom into its canonical op."""

from torch.fx import Graph

from fusion_patterns.engine.step import Step
from fusion_patterns.idioms.gate import GateIdiom
from fusion_patterns.idioms.matmul import MatmulIdiom, PaddedMatmulIdiom
from fusion_patterns.idioms.quant.four_bit import UnpackedMatmulIdiom
from fusion_patterns.idioms.quant.humming import HummingMatmul
from fusion_patterns.idioms.quant.quantise import QuantiseIdiom
from fusion_patterns.idioms.quant.scaled_matmul import IntMatmulIdiom, ScaledMatmulIdiom
from fusion_patterns.idioms.quant.torchao_packed import MslkMatmul, TinygemmMatmul
from fusion_patterns.idioms.quant.vllm_ops import VllmOtherMatmul, VllmQuantise, VllmScaledMatmul
from fusion_patterns.idioms.quant.vllm_packed import VllmPackedMatmul
from fusion_patterns.idioms.quant.weight_only import DequantisedMatmulIdiom, PackedMatmulIdiom
from fusion_patterns.idioms.rms_norm import RMSNormIdiom
from fusion_patterns.idioms.rope.complex import ComplexRopeIdiom
from fusion_patterns.idioms.rope.gated_queries import VllmGatedQueries
from fusion_patterns.idioms.rope.real import RopeIdiom
from fusion_patterns.idioms.rope.unread import UnreadRope
from fusion_patterns.idioms.vllm_linear import VllmSkinnyLinear
from fusion_patterns.idioms.vllm_ops import VllmGate, VllmNorm, VllmRope


def sweeps(graph: Graph, quantised: bool) -> list[list[Step]]:
    """Quantisers go first: until they are raised, a norm's result seems to have two readers."""
    if not quantised:
        return [idiom_rules(), [UnreadRope()]]
    quantisers = [QuantiseIdiom(), VllmQuantise()]
    products = [ScaledMatmulIdiom(), IntMatmulIdiom(), VllmScaledMatmul(), VllmOtherMatmul()]
    weight_only: list[Step] = [DequantisedMatmulIdiom(), PackedMatmulIdiom(graph)]
    weight_only += [UnpackedMatmulIdiom(), VllmPackedMatmul(), HummingMatmul()]
    weight_only += [TinygemmMatmul(), MslkMatmul()]
    return [[*quantisers, *products], idiom_rules(), [*weight_only, UnreadRope()]]


def idiom_rules() -> list[Step]:
    return [
        RMSNormIdiom(),
        RopeIdiom(),
        ComplexRopeIdiom(),
        GateIdiom(),
        MatmulIdiom(),
        PaddedMatmulIdiom(),
        VllmNorm(),
        VllmRope(),
        VllmGatedQueries(),
        VllmGate(),
        VllmSkinnyLinear(),
    ]
