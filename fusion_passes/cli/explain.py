"""`fusion-passes explain`: what is fused in each layer, and each near miss."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import torch

from fusion_kernels.cards.card import HOPPER, card_of
from fusion_passes.cli.groups import groups_of
from fusion_passes.cli.models import UNQUANTISED, Source, chosen_passes
from fusion_passes.cli.outcome import Answer, progress, require_writable
from fusion_passes.cli.survey import Survey
from fusion_passes.report import Report


def run(options: Any) -> Answer:
    require_writable(options.html)
    passes, source = chosen_passes(options), Source(options.model, options.trust_remote_code)
    card = card_of(torch.device("cuda")) if torch.cuda.is_available() else HOPPER
    survey = Survey(passes, options.force, card)
    survey.take(source, getattr(torch, options.dtype), options.batch, options.tokens)
    groups, counts = groups_of(survey), Counter[str]()
    for group in groups:
        counts.update({name: n * (len(group.layers) or 1) for name, n in group.fused.items()})

    step = "a decode step" if options.tokens == 1 else f"a step of {options.tokens} tokens"
    notes = [f"For {step} at batch {options.batch}, in {options.dtype} on {card.arch}."]
    notes += source.warnings
    notes += [UNQUANTISED] * source.is_quantised
    if survey.graphs > 1:
        notes.append(
            f"The model breaks into {survey.graphs} graphs. One that layers share is counted once, "
            "and may be listed outside them."
        )
    notes.append(f"In all, {Report(counts)}")
    lines = [options.model, *notes]
    for group in groups:
        lines += ["", group.title, f"  {Report(group.fused)}"]
        for site in group.missed:
            lines.append(f"  skipped {site.pass_name}: {site.reason}")
            lines += [f"    {site.source}: {site.code}"] * bool(site.source)
    if options.html is not None:
        from fusion_passes.cli.page import render

        options.html.write_text(render(options.model, notes, groups), "utf-8")
        progress(f"Wrote {options.html}")
    listed = [
        {"layers": g.layers, "counts": g.fused, "sites": [*map(asdict, g.part.sites)]}
        for g in groups
    ]
    data = {"model": options.model, "card": card.arch, "counts": counts, "groups": listed}
    return Answer("\n".join(lines), data)
