"""The layers of a survey in which the same happens."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from fusion_passes.cli.survey import Entry, Part, Survey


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


def groups_of(survey: Survey) -> list[Group]:
    groups: list[Group] = []
    for index, traced in enumerate(survey.traced_as):
        part = survey.parts.get(traced, Part())
        if same := next((each for each in groups if each.part.sites == part.sites), None):
            same.layers.append(index)
        else:
            groups.append(Group([index], part))
    return [*groups, Group([], survey.parts.get(None, Part()))]
