"""The layers of a survey in which the same happens."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from fusion_passes.cli.parts import Entry, Part, Parts, Work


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
    def missed(self) -> list[Entry]:
        return [site for site in self.part.sites if site.reason is not None]

    @property
    def left(self) -> list[Work]:
        """What the host still runs."""
        return [each for each in self.part.work_after if not each.is_ours]

    @property
    def launches(self) -> dict[str, int]:
        sides = {"before": self.part.work_before, "after": self.part.work_after}
        return {side: sum(each.launches for each in work) for side, work in sides.items()}

    @property
    def remarks(self) -> list[str]:
        places: dict[str, list[str]] = {}
        for each in self.left:
            places.setdefault(each.op, []).append(each.module)
        left = []
        for op, modules in places.items():
            names = ", ".join(dict.fromkeys(filter(None, modules)))
            left.append(f"{op} x{len(modules)}" + f" ({names})" * bool(names))
        taken = [f"{each.op} ({each.module})" for each in self.part.taken]
        return [
            *[f"taken over inside vLLM's ops: {'; '.join(taken)}"] * bool(taken),
            f"left to the host: {'; '.join(left) or 'nothing'}",
            f"launches, estimated: {in_words(self.launches)}",
        ]


def in_words(launches: Mapping[str, int]) -> str:
    return f"{launches['before']} before, {launches['after']} after"


def _outcome(part: Part) -> Any:
    return part.sites, part.work_before, part.work_after, part.taken


def groups_of(parts: Parts, traced_as: Iterable[int]) -> list[Group]:
    """`traced_as` has for each layer the index in `parts` of one that is like it."""
    groups: list[Group] = []
    for index, traced in enumerate(traced_as):
        part = parts.get(traced, Part())
        if same := next((each for each in groups if _outcome(each.part) == _outcome(part)), None):
            same.layers.append(index)
        else:
            groups.append(Group([index], part))
    return [*groups, Group([], parts.get(None, Part()))]
