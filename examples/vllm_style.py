"""A pattern and a pass that are written the way vLLM's own are. Neither imports fusion-passes.

They replace the RMSNorm of each head of q and k. With this folder on `PYTHONPATH`, either loads
through `custom_passes`: as `"vllm_style:HeadNormPass"` or as `"vllm_style:HeadNormPattern"`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor import pattern_matcher as pm
from torch.fx import Graph
from vllm import ir
from vllm.compilation.passes.inductor_pass import enable_fake_mode
from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass
from vllm.config import VllmConfig, get_layers_from_vllm_config

MAX_TOKENS = 8


@torch.library.custom_op("example::head_norm", mutates_args=())
def head_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """A kernel of your own would go here."""
    return F.rms_norm(x, weight.shape, weight, eps).contiguous()


@head_norm.register_fake
def _(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x.new_empty(x.shape)


class HeadNormPattern:
    def __init__(
        self, vllm_config: VllmConfig, head_dim: int, num_heads: int, num_kv_heads: int, eps: float
    ) -> None:
        self.dtype, self.device = vllm_config.model_config.dtype, vllm_config.device_config.device
        self.head_dim, self.heads, self.eps = head_dim, (num_heads, num_kv_heads), eps

    def get_inputs(self) -> list[Tensor]:
        sizes = (5, self.heads[0], self.head_dim), (self.head_dim,)
        return [torch.empty(size, dtype=self.dtype, device=self.device) for size in sizes]

    def register(self, pm_pass: pm.PatternMatcherPass) -> None:
        def pattern(x: Tensor, weight: Tensor) -> Tensor:
            return ir.ops.rms_norm(x, weight, self.eps)

        def replacement(x: Tensor, weight: Tensor) -> Tensor:
            return head_norm(x, weight, self.eps)

        def is_by_head(match: pm.Match) -> bool:
            sizes = tuple(match.kwargs["x"].meta["val"].shape)
            return len(sizes) > 2 and sizes[-2:] in [(n, self.head_dim) for n in self.heads]

        inputs = self.get_inputs()
        pm.register_replacement(pattern, replacement, inputs, pm.fwd_only, pm_pass, is_by_head)


class HeadNormPass(VllmInductorPass):
    @enable_fake_mode
    def __init__(self, vllm_config: VllmConfig) -> None:
        from vllm.model_executor.layers.attention import Attention

        super().__init__(vllm_config)
        self.patterns = pm.PatternMatcherPass(pass_name="head_norm")
        layer, *_ = get_layers_from_vllm_config(vllm_config, Attention).values()
        eps = vllm_config.model_config.hf_text_config.rms_norm_eps
        sizes = layer.head_size, layer.num_heads, layer.num_kv_heads
        HeadNormPattern(vllm_config, *sizes, eps).register(self.patterns)

    def is_applicable_for_range(self, compile_range: Any) -> bool:
        return compile_range.end <= MAX_TOKENS

    @VllmInductorPass.time_and_log
    def __call__(self, graph: Graph) -> None:
        self.matched_count = self.patterns.apply(graph)
