"""What was fused, and what was not and why."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field

from fusion_passes.selection import PASS_NAMES

FORMAT_VERSION = 1
NO_MATCH = "nothing matched"
"""How the reason begins for a graph in which a traced rule has found no site."""


@dataclass(frozen=True)
class Skip:
    """A near miss: code that resembles a pass's target and was left as it was."""

    pass_name: str
    reason: str
    node: str = ""
    """Its name in Inductor's post-grad graph."""
    source: str = ""
    """`file:line` of the model's code, where the graph has it."""


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    """Sites rewritten, by pass. A site counts also when a later pass has absorbed it."""
    skipped: list[Skip] = field(default_factory=list)

    def add(self, other: "Report") -> None:
        self.counts.update(other.counts)
        self.skipped.extend(other.skipped)

    def __str__(self) -> str:
        names = dict.fromkeys([*PASS_NAMES, *self.counts])
        fused = ", ".join(f"{name} x{self.counts[name]}" for name in names if self.counts[name])
        lines = [f"fused: {fused or 'nothing'}"]
        groups: dict[tuple[str, str], list[Skip]] = {}
        for skip in self.skipped:
            if not (skip.reason.startswith(NO_MATCH) and self.counts[skip.pass_name]):
                groups.setdefault((skip.pass_name, skip.reason), []).append(skip)
        for (name, reason), skips in groups.items():
            where = f" [{skips[0].source}]" if skips[0].source else ""
            lines.append(f"skipped {name} x{len(skips)}: {reason}{where}")
        return "\n".join(lines)

    def to_json(self) -> str:
        skipped = [asdict(skip) for skip in self.skipped]
        return json.dumps({"version": FORMAT_VERSION, "counts": self.counts, "skipped": skipped})

    @classmethod
    def from_json(cls, text: str) -> "Report":
        try:
            stored = json.loads(text.removeprefix("\ufeff"))
            if stored["version"] == FORMAT_VERSION:
                return cls(Counter(stored["counts"]), [Skip(**skip) for skip in stored["skipped"]])
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"not a fusion-passes report: {error!r}") from None
        raise ValueError(
            f"the report has format version {stored['version']}; "
            f"this release reads version {FORMAT_VERSION}"
        )
