"""`explain` as one page without scripts or links. Whatever comes from a model is escaped."""

import math
from html import escape
from importlib import resources

from fusion_passes.cli.groups import Group
from fusion_passes.cli.parts import Step

_ROW, _GUTTER = 22, 84
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(model: str, notes: list[str], groups: list[Group]) -> str:
    style = (resources.files(__package__) / "page.css").read_text("utf-8")
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>fusion-passes: {escape(model)}</title><style>{style}</style>
<h1>{escape(model)}</h1>
{"".join(f"<p>{escape(note)}</p>" for note in notes)}
{"".join(map(_sites, groups))}
{_graphs(groups) if groups else ""}
</html>
"""


def _graphs(groups: list[Group]) -> str:
    shown = max(groups, key=lambda group: (len(group.layers), group.layers))
    before, after = shown.part.before, shown.part.after
    sides = _graph("Before", before, after, "gone") + _graph("After", after, before, "new")
    layer = f"layer {shown.layers[0]}" if shown.layers else "the model"
    return f"""<h2>The graph of {layer}</h2>
<p>Each line joins an op to one below that reads its result. Views are left out.
<span class="gone">These ops</span> were replaced by <span class="new">these</span>.</p>
<div class="sides">{sides}</div>"""


def _sites(group: Group) -> str:
    rows = [
        f'<tr><td class="{"missed" if site.reason else "new"}">{escape(site.pass_name)}</td>'
        f"<td>{escape(site.reason or 'fused')}</td><td>{escape(site.module)}</td>"
        f"<td>{escape(site.source)} <code>{escape(site.code)}</code></td></tr>"
        for site in group.part.sites
    ]
    header = "<tr><th>Pass</th><th>Result</th><th>Module</th><th>Source</th></tr>"
    table = f"<table>{header}{''.join(rows)}</table>" if rows else "<p>Nothing to fuse.</p>"
    remarks = "".join(f"<p>{escape(each[0].upper() + each[1:])}</p>" for each in group.remarks)
    return f"<h2>{group.title}</h2>{table}{remarks}"


def _graph(title: str, steps: list[Step], others: list[Step], style: str) -> str:
    shared = {(step.name, step.op) for step in others}
    heights = {step.name: (index + 0.5) * _ROW for index, step in enumerate(steps)}
    shapes, rows, x = [], [], _GUTTER - 6
    for step in steps:
        end, mark = heights[step.name], "" if (step.name, step.op) in shared else style
        for start in sorted({heights[name] for name in step.inputs if name in heights}):
            bend = round(x - min(10 * math.sqrt(abs(end - start) / _ROW), _GUTTER + 12))
            shapes.append(f'<path d="M{x} {start}C{bend} {start} {bend} {end} {x} {end}"/>')
        shapes.append(f'<circle cx="{x}" cy="{end}" r="2.5"/>')
        text = f"<b>{escape(step.op)}</b> {escape(step.result)} <i>{escape(step.module)}</i>"
        rows.append(f'<li class="{mark}">{text}</li>')
    edges = f'<svg width="{_GUTTER}" height="{len(steps) * _ROW}">{"".join(shapes)}</svg>'
    heading = f"<h3>{title}: {len(steps)} ops</h3>"
    return f'<section>{heading}<div class="graph">{edges}<ol>{"".join(rows)}</ol></div></section>'
