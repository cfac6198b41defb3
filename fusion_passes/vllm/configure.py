"""What a non-empty `custom_passes` changes in a `CompilationConfig`."""

from typing import Any

from fusion_passes.selection import select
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
        from fusion_passes.vllm.start_up import PluginPass
    except (ImportError, AttributeError) as error:
        raise cannot_hook(str(error)) from error
    if not hasattr(super(type(config), config), "set_splitting_ops_for_v1"):
        raise cannot_hook("its config has no set_splitting_ops_for_v1")

    theirs = config.inductor_compile_config.get(_POST_PASS)
    if isinstance(theirs, PluginPass):
        theirs = theirs.after
    ours = PluginPass(config.custom_passes, after=theirs)
    config.inductor_compile_config[_POST_PASS] = ours
    # Above the crossover the linear layers stay with cuBLAS and CUTLASS, in a graph of their own.
    has_linears = {"fused_linear", "quant_matmul"} & set(ours.selection.names)
    if has_linears and config.compile_ranges_endpoints is None:
        config.compile_ranges_endpoints = [MAX_TOKENS]


def keep_cache_write_in_graph(config: Any) -> None:
    """By default vLLM cuts its graphs at the cache write, which hides it from every pass."""
    names = config.inductor_compile_config[_POST_PASS].selection.names
    for name, write in _CACHE_WRITES.items():
        if name in names and write in config.splitting_ops:
            config.splitting_ops.remove(write)
