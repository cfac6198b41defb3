"""The sweep's results, and their table in the docs."""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
RESULTS, PAGE = ROOT / "tools/results/uncompiled.jsonl", ROOT / "docs/uncompiled.md"
_CAUSES = re.compile(r"(.+?)(?: (\[\w+\.py:\d+\]))?(?:; (?=it |trac|the tool)|$)")


def load() -> dict[str, Any]:
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return {row["architecture"]: row for row in map(json.loads, lines)}


def _gist(stop: str) -> str:
    """Each error's first sentence, with its line if that is vLLM's."""
    causes = []
    for cause, line in _CAUSES.findall(stop):
        cause = re.split(r" \(e\.g\.|, but there was|\. (?=[A-Z])", cause)[0].rstrip(":. ")
        causes.append(cause if not line or "hopper.py" in line else f"{cause} {line}")
    return "; ".join(causes)


def render(page: str, rows: dict[str, Any]) -> str:
    lines = [["Architecture", "Result", "Fused", "What stopped it", "Ran on"], ["---"] * 5]
    for name, row in sorted(rows.items()):
        stop = _gist(row["stop"]).replace("|", "/").replace("`", "'")
        lines.append([name, row["result"], row["fused"], stop and f"`{stop}`", "CPU only"])
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return re.sub(r"(?s)(?<=<!-- table: layers -->\n).*?(?=<!-- end -->)", lambda _: table, page)


def store(row: dict[str, Any]) -> None:
    rows = load() | {row["architecture"]: row}
    RESULTS.write_text("".join(json.dumps(rows[name]) + "\n" for name in sorted(rows)))
    PAGE.write_text(render(PAGE.read_text(), rows))
