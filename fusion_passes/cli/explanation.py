"""What `explain` has found in either host, as text, as JSON and as a page."""

import re
from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Any

from fusion_kernels.cards.card import Card
from fusion_kernels.cards.tuning_file import users_verdicts
from fusion_passes.cli.groups import Group, in_words
from fusion_passes.cli.outcome import Answer, progress
from fusion_passes.cli.page import render
from fusion_passes.cli.parts import Entry
from fusion_passes.report import Report


@dataclass
class Explanation:
    host: str
    step: str
    """In words, as is the host."""
    kind: str
    tokens: int
    quantisation: str | None
    notes: list[str]
    groups: list[Group]
    """Empty if no pass runs."""

    def answer(self, options: Any, card: Card) -> Answer:
        """It also writes the page."""
        counts, launches = Counter[str](), Counter[str]()
        for group in self.groups:
            group.part.sites = [_with_advice_for(options, site) for site in group.part.sites]
            for _ in range(len(group.layers) or 1):
                counts.update(group.fused)
                launches.update(group.launches)
        setting = f"at batch {options.batch}, in {options.dtype} on {card.arch}, in {self.host}"
        notes = [f"For {self.step} {setting}.", *self.notes, *_on_timings(card)]
        notes.append(f"In all, {Report(counts)}")
        if self.groups:
            notes.append(f"Launches, as estimated from the graphs: {in_words(launches)}")
        lines = [options.model, *notes]
        for group in self.groups:
            lines += ["", group.title, *(f"  {line}" for line in _describe(group))]
        if options.html is not None:
            options.html.write_text(render(options.model, notes, self.groups), "utf-8")
            progress(f"Wrote {options.html}")
        data = {
            "model": options.model,
            "host": options.host,
            "card": card.arch,
            "counts": counts,
            "groups": [*map(_as_data, self.groups)],
            "step": {"kind": self.kind, "batch": options.batch, "tokens": self.tokens},
            "tp": options.tp,
            "quantisation": self.quantisation,
            "estimated_launches": launches or None,
            "notes": notes,
        }
        return Answer("\n".join(lines), data)


def _with_advice_for(options: Any, site: Entry) -> Entry:
    """A verdict holds for one host, dtype and width. The passes do not always know them."""
    if site.reason is None:
        return site
    reason, flags = site.reason, f" --tp {options.tp}" * (options.tp > 1)
    if options.host == "vllm":
        reason, flags = reason.replace("force=True", "FUSION_PASSES_FORCE=1"), " --host vllm"
    command = f"`fusion-passes tune MODEL{flags} --dtype {options.dtype}`"
    return replace(site, reason=re.sub(r"`fusion-passes tune MODEL[^`]*`", command, reason))


def _on_timings(card: Card) -> list[str]:
    if verdicts := users_verdicts().get(card.arch):
        return [f"Your tuning file for {card.arch} applies, with {len(verdicts)} verdicts."]
    return [] if card.is_measured else [f"No kernel has been timed on {card.arch}."]


def _as_data(group: Group) -> dict[str, Any]:
    return {
        "layers": group.layers,
        "counts": group.fused,
        "sites": [*map(asdict, group.part.sites)],
        "taken": [*map(asdict, group.part.taken)],
        "left": [{"op": each.op, "module": each.module} for each in group.left],
        "estimated_launches": group.launches,
    }


def _describe(group: Group) -> list[str]:
    lines = [str(Report(group.fused)), *group.remarks]
    for (name, reason, source, code), n in Counter(
        (site.pass_name, site.reason, site.source, site.code) for site in group.missed
    ).items():
        lines.append(f"skipped {name}{f' x{n}' * (n > 1)}: {reason}")
        lines += [f"  {source}: {code}".removesuffix(": ")] * bool(source)
    return lines
