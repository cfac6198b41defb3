"""`fusion-passes explain`: what is fused in each layer, what is left, and each near miss."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import torch

from fusion_kernels.cards.card import HOPPER, Card, card_of
from fusion_kernels.cards.names import card_named
from fusion_kernels.cards.tuning_file import users_verdicts
from fusion_passes.cli.groups import Group, groups_of, in_words
from fusion_passes.cli.models import Source, chosen_passes
from fusion_passes.cli.outcome import Answer, Failure, progress, require_writable
from fusion_passes.cli.quantisation import Quantisation
from fusion_passes.cli.ranks import Rank
from fusion_passes.cli.steps import step_of
from fusion_passes.cli.survey import Survey
from fusion_passes.report import Report


def run(options: Any) -> Answer:
    require_writable(options.html)
    passes, card = chosen_passes(options), _card(options.card)
    source, dtype = Source(options.model, options.trust_remote_code), getattr(torch, options.dtype)
    rank = Rank(source, options.tp, dtype) if options.tp > 1 else None
    quantisation = Quantisation(source.quantisation, card) if source.is_quantised else None
    step, survey = (
        step_of(source, options.batch, options.tokens),
        Survey(passes, options.force, card),
    )
    survey.take(source, step, dtype, rank, quantisation)
    groups, counts, launches = groups_of(survey), Counter[str](), Counter[str]()
    for group in groups:
        for _ in range(len(group.layers) or 1):
            counts.update(group.fused)
            launches.update(group.launches)

    notes = [
        f"For {step} at batch {options.batch}, in {options.dtype} on {card.arch}, in transformers."
    ]
    notes += [*source.warnings, *step.notes, *(quantisation.notes if quantisation else ())]
    if rank is not None:
        notes.append(
            f"This is one of {options.tp} ranks, split as vLLM would split it, with an all-reduce "
            "after each block."
        )
    if verdicts := users_verdicts().get(card.arch):
        notes.append(f"Your tuning file for {card.arch} applies, with {len(verdicts)} verdicts.")
    elif not card.is_measured:
        notes.append(f"No kernel has been timed on {card.arch}.")
    if survey.graphs > 1:
        notes.append(
            f"The model breaks into {survey.graphs} graphs. What runs between them is not counted."
        )
    notes.append(f"In all, {Report(counts)}")
    notes.append(f"Launches, as estimated from the graphs: {in_words(launches)}")
    lines = [options.model, *notes]
    for group in groups:
        lines += ["", group.title, *(f"  {line}" for line in _describe(group))]
    if options.html is not None:
        from fusion_passes.cli.page import render

        options.html.write_text(render(options.model, notes, groups), "utf-8")
        progress(f"Wrote {options.html}")
    listed = [
        {
            "layers": group.layers,
            "counts": group.fused,
            "sites": [*map(asdict, group.part.sites)],
            "left": [{"op": each.op, "module": each.module} for each in group.left],
            "estimated_launches": group.launches,
        }
        for group in groups
    ]
    data = {
        "model": options.model,
        "card": card.arch,
        "counts": counts,
        "groups": listed,
        "step": {"kind": step.kind, "batch": step.batch, "tokens": step.tokens},
        "tp": options.tp,
        "quantisation": quantisation and quantisation.method,
        "estimated_launches": launches,
        "notes": notes,
    }
    return Answer("\n".join(lines), data)


def _card(name: str | None) -> Card:
    if name is None:
        return card_of(torch.device("cuda")) if torch.cuda.is_available() else HOPPER
    try:
        return card_named(name)
    except ValueError as error:
        raise Failure(str(error)) from None


def _describe(group: Group) -> list[str]:
    lines = [str(Report(group.fused)), *group.remarks]
    for (name, reason, source, code), n in Counter(
        (site.pass_name, site.reason, site.source, site.code) for site in group.missed
    ).items():
        lines.append(f"skipped {name}{f' x{n}' * (n > 1)}: {reason}")
        lines += [f"  {source}: {code}"] * bool(source)
    return lines
