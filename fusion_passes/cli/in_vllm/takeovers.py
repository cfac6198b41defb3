"""Putting the passes' takeovers into a hollow model, and asking each whether it takes the step."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fusion_passes.cli.launches import GENERATED
from fusion_passes.cli.parts import Entry, Part, Parts, Taken, Work
from fusion_passes.vllm.inductor_pass import VllmPass
from fusion_passes.vllm.rules.paged_cache import unsupported_write, writes_plainly
from fusion_passes.vllm.table import PASSES
from fusion_passes.vllm.takeovers.routers import Gate, Routing
from fusion_passes.vllm.takeovers.sparse import IndexerTopK
from fusion_passes.vllm.takeovers.takeover import Installation, Place, Stage

_PARTIAL = Gate, Routing, IndexerTopK
"""They leave most of an op's work to vLLM."""


class Takeovers:
    def __init__(self, config: Any, ours: VllmPass) -> None:
        self._place = Place(torch.device("cuda"), ours.force, config)
        names = [name for name in ours.selection.names if name in PASSES]
        self._passes = [Installation(name, PASSES[name].takeovers) for name in names]

    def reach(self, stage: Stage) -> None:
        for each in self._passes:
            each.advance(stage, self._place)

    def record(self, parts: Parts, layers: Sequence[nn.Module], batch: int, queries: int) -> None:
        homes = {
            id(module): (index, path)
            for index, layer in enumerate(layers)
            for path, module in layer.named_modules()
        }
        for layer in self._place.config.compilation_config.static_forward_context.values():
            index, module = homes.get(id(layer), (None, ""))
            self._record_write(parts.get(index, Part()), layer, module)
        for each in self._passes:
            for takeover, place, reason in each.outcomes:
                index, module = homes.get(id(place.layer), (None, ""))
                part = parts.setdefault(index, Part())
                reason = reason or takeover.declines(place, batch, queries)
                site = Entry(each.name, reason, module, "", "")
                if reason is None:
                    words = re.sub(r"\B(?=[A-Z])", " ", type(takeover).__name__).lower()
                    part.taken.append(Taken(words, module))
                    part.sites += [site] * takeover.is_counted
                    if not isinstance(takeover, _PARTIAL):
                        part.work_after = [_as_ours(x, module) for x in part.work_after]
                elif site not in part.sites:
                    part.sites.append(site)

    def _record_write(self, part: Part, layer: Any, module: str) -> None:
        """The op that has taken a cache write may hand it back, once it meets the backend."""
        kind = type(getattr(layer, "impl", None))
        is_fused = any(x.pass_name == "rope_kv_cache" and not x.reason for x in part.sites)
        if is_fused and hasattr(kind, "do_kv_cache_update"):
            is_known = writes_plainly(kind)
            if reason := unsupported_write(is_known, layer.kv_cache_dtype, self._place.device):
                reason = f"its op leaves the write to {kind.__name__}, because {reason}"
                part.sites.append(Entry("rope_kv_cache", reason, module, "", ""))


def _as_ours(work: Work, module: str) -> Work:
    """A model from transformers calls its attention layer from the module around that."""
    is_attention = work.op.startswith("unified_") and "attention" in work.op
    is_there = work.module == module or (is_attention and module == f"{work.module}.attn")
    is_taken = is_there and work.op != GENERATED and not work.op.endswith("kv_cache_update")
    return dataclasses.replace(work, is_ours=True) if is_taken else work
