"""Components of a self-contained HTML report. All text is escaped here."""

import base64
import io
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from rtacoustic.files.atomic import replace_atomically
from rtacoustic.neural.fit import EpochRecord

BLUE, ORANGE = "#2563b0", "#d9600f"

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin: 2rem 0 .2rem; font-size: 1.15rem }
h2 + p { color: #566070; margin: 0 0 .6rem }
ul { padding-left: 1.1rem } li:last-child { font-weight: 600 }
.wide { overflow-x: auto } img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #e1e5eb; text-align: left }
.grid td + td, .grid th + th { text-align: center; padding: .2rem .5rem }
.grid th + th span { writing-mode: vertical-rl; rotate: 180deg }
th { vertical-align: bottom }
"""


class ShadedCell(NamedTuple):
    """A table cell with background `colour` at an `intensity` from 0 to 1."""

    text: str
    colour: str
    intensity: float


def write_page(path: Path, title: str, summary: str, sections: Iterable[str]) -> None:
    """Write an HTML page with `title`, the lines of `summary` and the `sections` atomically."""
    lines = "".join(f"<li>{escape(line)}</li>" for line in summary.splitlines())
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>"
        f"<h1>{escape(title)}</h1><ul>{lines}</ul>\n" + "\n".join(sections) + "</html>\n"
    )
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")


def render_section(heading: str, note: str, body: str) -> str:
    """Return a section; `body` is HTML from `render_table` or `render_plot`."""
    return f'<h2>{escape(heading)}</h2><p>{escape(note)}</p><div class="wide">{body}</div>'


def render_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, grid: bool = False
) -> str:
    """Return an HTML table. With `grid`, columns are narrow and their headings are vertical."""
    head = "".join(f"<th><span>{escape(heading)}</span></th>" for heading in headings)
    body = "".join(f"<tr>{''.join(map(_render_cell, row))}</tr>" for row in rows)
    return f'<table class="{"grid" if grid else "list"}"><tr>{head}</tr>{body}</table>'


def render_plot(
    draw_axes: Callable[[Any], None],
    x_label: str,
    y_label: str,
    size_in: tuple[float, float] = (6.4, 3.2),
) -> str:
    """Call `draw_axes` on new matplotlib axes and return the figure as an embedded PNG."""
    figure = Figure(figsize=size_in, layout="constrained")
    axes = figure.subplots()
    draw_axes(axes)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0] and not axes.get_legend():
        axes.legend(frameon=False)
    png_buffer = io.BytesIO()
    figure.savefig(png_buffer, format="png", dpi=150, metadata={"Software": None})
    data_url = f"data:image/png;base64,{base64.b64encode(png_buffer.getvalue()).decode()}"
    description = escape(f"{y_label} against {x_label}")
    return f'<img width="{100 * size_in[0]:.0f}" alt="{description}" src="{data_url}">'


def render_learning_curve(learning_curves: Sequence[Sequence[EpochRecord]]) -> str:
    """Return the section that plots each fold's training and held-out loss."""

    def draw_axes(axes: Any) -> None:
        for index, curve in enumerate(learning_curves):
            epochs, legend_prefix = [epoch.number for epoch in curve], "_" if index else ""
            axes.plot(epochs, [e.loss for e in curve], color=BLUE, label=f"{legend_prefix}training")
            if curve and curve[0].validation_loss is not None:
                losses = [epoch.validation_loss for epoch in curve]
                axes.plot(epochs, losses, color=ORANGE, label=f"{legend_prefix}held out")
        axes.set_ylim(bottom=0)

    note = (
        "One line per fold. The training loss includes the L2 penalty, dropout and mixup, so it "
        "may exceed the held-out loss. A rising held-out loss indicates overfitting."
    )
    return render_section("Learning curve", note, render_plot(draw_axes, "epoch", "loss"))


def _render_cell(value: object) -> str:
    if isinstance(value, ShadedCell):
        alpha = round(150 * min(max(value.intensity, 0), 1))
        return f'<td style="background:{value.colour}{alpha:02x}">{escape(value.text)}</td>'
    return f"<td>{escape(str(value))}</td>"
