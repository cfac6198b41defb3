"""`explain` for a model as vLLM runs it, in the process that `process.py` has started."""

from typing import Any

import torch
from vllm.compilation.counter import compilation_counter
from vllm.config import set_current_vllm_config

from fusion_kernels.cards.card import Card
from fusion_kernels.cards.problem import DECODE_TOKENS
from fusion_passes.cli.explanation import Explanation
from fusion_passes.cli.groups import Group, groups_of
from fusion_passes.cli.in_vllm import choices, engine
from fusion_passes.cli.in_vllm.absent_gpu import without_work
from fusion_passes.cli.in_vllm.pieces import Pieces
from fusion_passes.cli.in_vllm.takeovers import Takeovers
from fusion_passes.cli.in_vllm.uncompiled import trace_layers
from fusion_passes.cli.models import chosen_passes
from fusion_passes.cli.outcome import Answer, progress
from fusion_passes.cli.parts import Recorder
from fusion_passes.compile.backend import POST_PASS
from fusion_passes.vllm import releases
from fusion_passes.vllm.hooks.summary import why_not_compiled
from fusion_passes.vllm.layers import engines
from fusion_passes.vllm.layers.captured import decoder_layers
from fusion_passes.vllm.takeovers.takeover import Stage

_NOT_COUNTED = (
    "The logits and the sampling are outside the graphs. An op that hides its kernels from them, "
    "such as attention or the experts, counts as one launch."
)
_OVERRIDES = 'custom_overrides=["all"] needs no compiler. What it replaces is not listed here.'


def explain(options: Any, card: Card) -> Answer:
    chosen_passes(options)
    source = engine.VllmSource.of(options, card)
    with source.running_unfused("start vLLM on"):
        config = engine.configure(source, options)
    step = engine.Step(config, options.batch, options.tokens)
    notes = [*source.warnings]
    if not releases.is_supported():
        notes.append(f"Warning: only vLLM {releases.IN_WORDS} are tested.")
    with set_current_vllm_config(config), torch.no_grad():
        groups = _survey(source, config, step, card, notes)
    return Explanation(
        host=f"vLLM {releases.installed()}",
        step=str(step),
        kind=step.kind,
        tokens=step.queries,
        quantisation=config.model_config.quantization,
        notes=notes,
        groups=groups,
    ).answer(options, card)


def _survey(
    source: engine.VllmSource, config: Any, step: engine.Step, card: Card, notes: list[str]
) -> list[Group]:
    ours = config.compilation_config.inductor_compile_config[POST_PASS]
    if ours.withheld:
        notes.append(f"No built-in pass runs, because {ours.withheld}.")
        if not ours.selection.own:
            return []
    is_compiled = not why_not_compiled(config)
    if not is_compiled and _is_left_alone(config, step, notes):
        return []
    takeovers, pieces = Takeovers(config, ours), Pieces(config, step.padded)
    engine.join_ranks(config.parallel_config.tensor_parallel_size)
    with choices.granted(notes):
        takeovers.reach(Stage.NO_MODEL)
        with source.running_unfused("build, in vLLM without a GPU,"), without_work():
            model = engine.build(config)
        is_compiled = is_compiled and compilation_counter.num_models_seen > 0
        if not is_compiled and _is_left_alone(config, step, notes):
            return []
        ours.build(config)
        with without_work(shortcuts=False):
            takeovers.reach(Stage.READY)
        layers = list(dict.fromkeys(decoder_layers(model, config)))  # Two lists may share them.
        pieces.recorder = Recorder(layers, card, step.padded)
        progress(f"Tracing {len(layers)} layers")
        with source.running_unfused("trace, in vLLM without a GPU,"):
            if is_compiled:
                step.run(model)
                parts = pieces.parts
            else:
                parts = trace_layers(config, step, model, layers, pieces.recorder)
    takeovers.record(parts, layers, step.requests, step.queries)
    notes += [*step.notes(pieces.range if is_compiled else None), *choices.in_words(config, layers)]
    notes.append(_NOT_COUNTED)
    return groups_of(parts, range(len(layers)))


def _is_left_alone(config: Any, step: engine.Step, notes: list[str]) -> bool:
    """For a model that vLLM does not compile. If so, the notes say why."""
    force = config.compilation_config.inductor_compile_config[POST_PASS].force
    reason = engines.why_not(config, torch.device("cuda"), force)
    if not reason and (step.queries > 1 or step.padded not in engines.captured_sizes(config)):
        reason = f"its layers are rewritten only in CUDA graphs of up to {DECODE_TOKENS} decodes"
    if reason:
        notes.append(f"No pass runs, because vLLM does not compile this model, and {reason}.")
        notes.append(_OVERRIDES)
    return bool(reason)
