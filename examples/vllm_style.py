"""A pattern and a pass that are written the way vLLM's own are. Neither imports fusion-passes.

They replace the RMSNorm of each head of q and k. With this folder on `PYTHONPATH`, either loads
through `custom_passes`: as `"vllm_style:HeadNormPass"` or as `"vllm_style:HeadNormPattern"`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor import pattern_matcher as pm
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx import Graph, GraphModule
from vllm import ir
from vllm.compilation.passes.inductor_pass import enable_fake_mode
from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass
from vllm.config import VllmConfig, get_layers_from_vllm_config

MAX_TOKENS = 8


@torch.library.custom_op("example::head_norm", mutates_args=())
def head_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """A kernel of your own would go here."""
    heads = x.unflatten(-1, (-1, len(weight)))
    return F.rms_norm(heads, weight.shape, weight, eps).contiguous()


@head_norm.register_fake
def _(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // len(weight), len(weight))


class HeadNormPattern:
    def __init__(
        self, vllm_config: VllmConfig, head_dim: int, num_heads: int, num_kv_heads: int, eps: float
    ) -> None:
        self.dtype, self.device = vllm_config.model_config.dtype, vllm_config.device_config.device
        self.head_dim, self.num_heads, self.eps = head_dim, num_heads, eps

    def get_inputs(self) -> list[Tensor]:
        sizes = (5, self.num_heads * self.head_dim), (self.head_dim,)
        return [torch.empty(size, dtype=self.dtype, device=self.device) for size in sizes]

    def register(self, pm_pass: pm.PatternMatcherPass) -> None:
        def pattern(q: Tensor, weight: Tensor) -> Tensor:
            heads = q.view(*q.shape[:-1], q.shape[-1] // self.head_dim, self.head_dim)
            return ir.ops.rms_norm(heads, weight, self.eps)

        def replacement(q: Tensor, weight: Tensor) -> Tensor:
            return head_norm(q, weight, self.eps)

        pm.register_replacement(pattern, replacement, self.get_inputs(), _trace, pm_pass)


def _trace(*args: Any, **kwargs: Any) -> GraphModule:
    traced = pm.fwd_only(*args, **kwargs)
    view_to_reshape(traced)
    return traced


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
