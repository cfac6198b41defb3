"""Bars of gains over a baseline. A loss hangs below the line at 1."""

from pathlib import Path

from fusion_passes.cli.outcome import Failure

Panel = dict[str, dict[str, float]]
"""For each series, the gain in each case."""

_FORMATS = (".svg", ".png", ".pdf")


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise Failure(f"the plot's name must end in one of {', '.join(_FORMATS)}: {path}")


def draw(path: Path, panels: dict[str, Panel]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Names stay text, and the same figures give the same file.
    style = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        most = max(sum(map(len, panel.values())) for panel in panels.values())
        figure = Figure(figsize=(max(9, most / 3), 1 + 2.3 * len(panels)), layout="constrained")
        for row, (title, panel) in enumerate(panels.items()):
            axes = figure.add_subplot(len(panels), 1, row + 1)
            cases = list(dict.fromkeys(case for gains in panel.values() for case in gains))
            width = 0.85 / len(panel)
            for index, (name, gains) in enumerate(panel.items()):
                places = [
                    cases.index(case) + (index - (len(panel) - 1) / 2) * width for case in gains
                ]
                bars = axes.bar(
                    places, [g - 1 for g in gains.values()], width, bottom=1, label=name
                )
                axes.bar_label(bars, [f"{g:.2f}" for g in gains.values()], fontsize=7, padding=1)
            axes.axhline(1, color="black", linewidth=0.8)
            axes.set_xticks(range(len(cases)), cases)
            axes.set_title(title, loc="left")
            axes.set_ylabel("times as fast")
            axes.use_sticky_edges = False
            axes.margins(x=0.01, y=0.1)
            axes.spines[["top", "right"]].set_visible(False)
            if row == 0:
                figure.legend(frameon=False, ncols=3, loc="outside lower center")
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
