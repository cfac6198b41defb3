"""Tables in the manual that a tool writes, each between two comments."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]


def markdown(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    for cells in (header, ["---"] * len(header), *rows):
        yield f"| {' | '.join(cells)} |"


def fill(page: str, table: Callable[[str], Iterable[str]]) -> str:
    def filled(match: re.Match[str]) -> str:
        return "\n".join([match[1], *table(match[2]), "<!-- end -->"])

    return re.sub(r"(<!-- table: (\S+) -->).*?<!-- end -->", filled, page, flags=re.S)
