"""What `explain` says of some real models, by default and forced: `python -m tools.real_widths`"""

import tempfile
from collections import Counter

from fusion_passes.cli import explain
from fusion_passes.cli.main import parser
from tools import models
from tools.pages import ROOT, fill, markdown

_PAGE = ROOT / "docs" / "models.md"
_MODELS = ("qwen3-8b", "qwen3.5-4b", "qwen3-30b-a3b", "gpt-oss-20b", "deepseek-v2-lite")
_LAYERS = 4
_COLUMNS = {
    f"{card}, batch {batch}": ["--card", card, "--batch", str(batch)]
    for card in ("H100", "A100")
    for batch in (1, 32)
}


def _in_words(counts: Counter[str]) -> str:
    return ", ".join(f"`{name}` {count}" for name, count in counts.items())


def _row(model: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        models.config(model, _LAYERS).save_pretrained(folder)
        forced, *others = (
            explain.run(parser().parse_args(["explain", folder, *flags])).data["counts"]
            for flags in (["--card", "H100", "--force"], *_COLUMNS.values())
        )
    return [model, _in_words(forced), *(_in_words(forced - each) or "none" for each in others)]


def main() -> None:
    header = ["Model", "Forced, batch 1", *(f"Fewer on an {each}" for each in _COLUMNS)]
    table = [*markdown(header, [*map(_row, _MODELS)])]
    before, mark, rest = _PAGE.read_text().partition("<!-- table: real-widths -->")
    own, end, after = rest.partition("<!-- end -->")
    _PAGE.write_text(before + fill(mark + own + end, lambda name: table) + after)


if __name__ == "__main__":
    main()
