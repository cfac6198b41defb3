"""`explain` for a model as transformers runs it."""

from typing import Any

import torch

from fusion_kernels.cards.card import Card
from fusion_passes.cli.explanation import Explanation
from fusion_passes.cli.groups import groups_of
from fusion_passes.cli.models import Source, chosen_passes
from fusion_passes.cli.outcome import Answer
from fusion_passes.cli.quantisation import Quantisation
from fusion_passes.cli.ranks import Rank
from fusion_passes.cli.steps import step_of
from fusion_passes.cli.survey import Survey


def explain(options: Any, card: Card) -> Answer:
    survey = Survey(chosen_passes(options), options.force, card)
    source = Source.of(options)
    dtype = getattr(torch, options.dtype)
    rank = Rank(source, options.tp, dtype) if options.tp > 1 else None
    quantisation = Quantisation(source.quantisation, card) if source.is_quantised else None
    step = step_of(source, options.batch, options.tokens)
    survey.take(source, step, dtype, rank, quantisation)

    notes = [*source.warnings, *step.notes, *(quantisation.notes if quantisation else ())]
    if rank is not None:
        notes.append(
            f"This is one of {options.tp} ranks, split as vLLM would split it, with an all-reduce "
            "after each block."
        )
    if (graphs := survey.recorder.graphs) > 1:
        notes.append(
            f"The model breaks into {graphs} graphs. What runs between them is not counted."
        )
    return Explanation(
        host="transformers",
        step=str(step),
        kind=step.kind,
        tokens=step.tokens,
        quantisation=quantisation.method if quantisation else None,
        notes=notes,
        groups=groups_of(survey.parts, survey.traced_as),
    ).answer(options, card)
