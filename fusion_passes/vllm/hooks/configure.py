"""What `custom_passes` and `custom_overrides` change, when they are not empty."""

from typing import Any

from fusion_passes.selection import select
from fusion_passes.vllm.hooks.workers import on_start
from fusion_passes.vllm.releases import cannot_hook

_POST_PASS = "post_grad_custom_post_pass"
_CACHE_WRITES = {
    "rope_kv_cache": "vllm::unified_kv_cache_update",
    "mla": "vllm::unified_mla_kv_cache_update",
}


def add_passes(config: Any) -> None:
    select(config.custom_passes)  # A mistake in the list should be the first thing said.
    try:
        from fusion_kernels.linear.config import MAX_TOKENS
        from fusion_passes.vllm.hooks.start_up import PluginPass
    except (ImportError, AttributeError) as error:
        raise cannot_hook(str(error)) from error
    if not hasattr(super(type(config), config), "set_splitting_ops_for_v1"):
        raise cannot_hook("its config has no set_splitting_ops_for_v1")

    theirs = config.inductor_compile_config.get(_POST_PASS)
    uncut: list[str] = []
    if isinstance(theirs, PluginPass):
        uncut, theirs = theirs.uncut, theirs.after
    ours = PluginPass(config.custom_passes, after=theirs)
    ours.uncut += uncut
    config.inductor_compile_config[_POST_PASS] = ours
    # Above the crossover the linear layers stay with cuBLAS and CUTLASS, in a graph of their own.
    has_linears = {"fused_linear", "quant_matmul"} & set(ours.selection.names)
    if has_linears and config.compile_ranges_endpoints is None:
        config.compile_ranges_endpoints = [MAX_TOKENS]


def add_overrides(config: Any) -> None:
    try:
        from fusion_passes.vllm.overrides import switch
    except (ImportError, AttributeError) as error:
        raise cannot_hook(str(error)) from error
    switch.select(config.custom_overrides)
    on_start(switch.start_worker)


def keep_cache_write_in_graph(config: Any) -> None:
    """By default vLLM cuts its graphs at the cache write, which hides it from every pass."""
    ours = config.inductor_compile_config[_POST_PASS]
    for name, write in _CACHE_WRITES.items():
        if name in ours.selection.names and write in config.splitting_ops:
            config.splitting_ops.remove(write)
            ours.uncut.append(write)


def cut_at_remote_writes(config: Any) -> None:
    """For a whole `VllmConfig`: a latent write that leaves the GPU must stay out of CUDA graphs."""
    compilation, write = config.compilation_config, _CACHE_WRITES["mla"]
    is_shared = config.parallel_config.prefill_context_parallel_size > 1
    is_on_host = getattr(config.attention_config, "hisparse_config", None) is not None
    uncut = compilation.inductor_compile_config[_POST_PASS].uncut
    if (is_shared or is_on_host) and write in uncut and write not in compilation.splitting_ops:
        compilation.splitting_ops.append(write)
