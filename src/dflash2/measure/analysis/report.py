"""An analysis as one HTML file, with its plots inside it."""

import base64
import io
from collections.abc import Callable
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dflash2.measure.analysis.diagnosis import Results
from dflash2.measure.analysis.recall import RULES
from dflash2.measure.analysis.sections import sections


def render(results: Results) -> str:
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)
    parts = [(each, _svg(results, _PLOTS[each.key]) if each.key in _PLOTS else None) for each in sections(results)]
    return template.render(results=results, parts=parts)


def _svg(results: Results, plot: Callable[[Axes, Results], None]) -> str:
    """The plot as SVG in base64, for a data URL."""
    figure = Figure((5.2, 3), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    plot(axes, results)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return base64.b64encode(svg.getvalue()).decode()


def _recall(axes: Axes, results: Results) -> None:
    rows = results["by_position"]
    for rule, label in zip(RULES, ("Top token", "Selector", "Perfect"), strict=True):
        axes.plot([row["position"] for row in rows], np.array([row[rule] for row in rows], float), ".-", label=label)
    axes.set(xlabel="Draft position", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)


def _attention(axes: Axes, results: Results) -> None:
    shares = np.array(results["attention_in_block"])
    layers, heads = (np.arange(1, count + 1) for count in shares.shape)
    mesh = axes.pcolormesh(heads, layers, shares, vmin=0, vmax=1, cmap="Blues")
    axes.set(xlabel="Head", ylabel="Layer", yticks=layers)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.invert_yaxis()
    axes.figure.colorbar(mesh, format=PercentFormatter(1))


def _context(axes: Axes, results: Results) -> None:
    rows = results["by_context"]
    axes.bar([f"{row['to'] + 1:,}" for row in rows], [row["acceptance"] for row in rows], width=0.6)
    axes.set(xlabel="Tokens of context, up to", ylabel="Acceptance length", xlim=(-1, len(rows)))


def _prompts(axes: Axes, results: Results) -> None:
    axes.hist([row["selector"] for row in results["by_prompt"]], bins=12, rwidth=0.9)
    axes.set(xlabel="Acceptance length", ylabel="Requests")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))


def _cycles(axes: Axes, results: Results) -> None:
    rows = results["cycles"]
    left = np.zeros(len(rows))
    for part, label in {"target": "Target", "drafting": "Drafting", "rest": "The rest"}.items():
        milliseconds = np.array([row[part] * 1000 / row["tokens"] for row in rows])
        bars = axes.barh([row["strategy"] for row in rows], milliseconds, left=left, label=label)
        left = left + milliseconds
    axes.bar_label(bars, [f"{row['speedup']:.2f}x" for row in rows], padding=4)
    axes.set(xlabel="Milliseconds a token (shorter is faster)", xlim=(0, 1.15 * left.max()))
    axes.invert_yaxis()
    axes.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))


_PLOTS = {
    "by_position": _recall,
    "attention_in_block": _attention,
    "by_context": _context,
    "by_prompt": _prompts,
    "cycles": _cycles,
}
