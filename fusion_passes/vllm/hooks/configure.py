"""What `custom_passes` and `custom_overrides` change in a config, when they are not empty.

This module loads the kernels, so the plugin imports it only then.
"""

from typing import Any

from fusion_passes.vllm import overrides
from fusion_passes.vllm.hooks.start_up import POST_PASS, PluginPass, StartUp
from fusion_passes.vllm.hooks.workers import on_start
from fusion_passes.vllm.releases import cannot_hook
from fusion_passes.vllm.table import PASSES


def add_passes(config: Any) -> None:
    if not hasattr(super(type(config), config), "set_splitting_ops_for_v1"):
        raise cannot_hook("its config has no set_splitting_ops_for_v1")
    theirs = config.inductor_compile_config.get(POST_PASS)
    uncut: list[str] = []
    if isinstance(theirs, PluginPass):
        uncut, theirs = theirs.uncut, theirs.after
    ours = PluginPass(config.custom_passes, after=theirs)
    ours.uncut += uncut
    config.inductor_compile_config[POST_PASS] = ours
    ends = {PASSES[name].most_tokens for name in ours.selection.names if name in PASSES} - {0}
    if ends and config.compile_ranges_endpoints is None:
        config.compile_ranges_endpoints = sorted(ends)


def add_overrides(config: Any) -> None:
    overrides.select(config.custom_overrides)
    on_start(StartUp)


def keep_cache_write_in_graph(config: Any) -> None:
    """By default vLLM cuts its graphs at the cache write, which hides it from every pass."""
    ours = config.inductor_compile_config[POST_PASS]
    for name, row in PASSES.items():
        if name in ours.selection.names and row.cache_write in config.splitting_ops:
            config.splitting_ops.remove(row.cache_write)
            ours.uncut.append(row.cache_write)
