"""`fusion-passes explain`: what is fused in each layer, and each near miss."""

from collections import Counter
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import torch

from fusion_kernels.cards.card import HOPPER, card_of
from fusion_passes.cli.models import UNQUANTISED, Source, chosen_passes
from fusion_passes.cli.outcome import Outcome, progress, require_writable
from fusion_passes.cli.survey import Part, Site, Survey
from fusion_passes.report import Report


@dataclass
class Group:
    """Layers in which the same happens. One without any stands for the rest of the model."""

    layers: list[int]
    part: Part

    @property
    def title(self) -> str:
        runs = (
            [n for _, n in run] for _, run in groupby(enumerate(self.layers), lambda x: x[1] - x[0])
        )
        spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        return f"Layer{'s' * (len(self.layers) > 1)} {spans}" if spans else "Outside the layers"

    @property
    def fused(self) -> Counter[str]:
        return Counter(site.pass_name for site in self.part.sites if site.reason is None)

    @property
    def missed(self) -> list[Site]:
        return [site for site in self.part.sites if site.reason is not None]


def groups_of(survey: Survey) -> list[Group]:
    groups: list[Group] = []
    for index, traced in enumerate(survey.traced_as):
        part = survey.parts.get(traced, Part())
        if same := next((each for each in groups if each.part.sites == part.sites), None):
            same.layers.append(index)
        else:
            groups.append(Group([index], part))
    return [*groups, Group([], survey.parts.get(None, Part()))]


def run(options: Any) -> Outcome:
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
    return Outcome("\n".join(lines), data)
