"""The sweep's results, and their table in the docs."""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
RESULTS, PAGE = ROOT / "tools/results/uncompiled.jsonl", ROOT / "docs/uncompiled.md"


def load() -> dict[str, Any]:
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return {row["architecture"]: row for row in map(json.loads, lines)}


def render(page: str, rows: dict[str, Any]) -> str:
    lines = [["Architecture", "Result", "Fused", "What stopped it", "Ran on"], ["---"] * 5]
    for name, row in sorted(rows.items()):
        stop = row["stop"].replace("|", "/").replace("`", "'")
        lines.append([name, row["result"], row["fused"], stop and f"`{stop}`", "CPU only"])
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return re.sub(r"(?s)(?<=<!-- table: layers -->\n).*?(?=<!-- end -->)", lambda _: table, page)


def store(row: dict[str, Any]) -> None:
    rows = load() | {row["architecture"]: row}
    RESULTS.write_text("".join(json.dumps(rows[name]) + "\n" for name in sorted(rows)))
    PAGE.write_text(render(PAGE.read_text(), rows))
