"""The README's chart. It has no background, and colours that show on light and dark pages alike."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib
from decoding import summary
from headline import PEER
from matplotlib.figure import Figure
from store import Origin
from tables import SETS

from dflash2.measure.bench.summary import ALL

_INK = "#768390"
_BARS = {
    PEER: ("llama.cpp at its fastest", "#9aa4af"),
    "plain": ("dflash2, plain", "#4c8fdd"),
    "auto": ("dflash2 with its drafter", "#2da44e"),
}
_BAR_WIDTH = 0.27
_STYLE: Any = {
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "dflash2",  # the same figures give the same file
    "font.size": 11,
    "text.color": _INK,
    "xtick.color": _INK,
    "axes.edgecolor": _INK,
}


def draw(headline: Mapping[str, Any], origin: Origin) -> str:
    """As SVG. Above each set stands the speedup of `auto` over the first bar."""
    requests = headline["requests"]
    clients = [client for client in _BARS if client in requests[0]["answers"]]
    groups = SETS | {ALL: "All"}
    with matplotlib.rc_context(_STYLE):
        figure = Figure((8.4, 3.6), layout="constrained")
        axes = figure.subplots()
        for index, client in enumerate(clients):
            rows = summary(requests, client, against=clients[0])
            name, colour = _BARS[client]
            offset = (index - (len(clients) - 1) / 2) * _BAR_WIDTH
            places = [place + offset for place in range(len(groups))]
            rates = [rows[key].tokens_per_second or 0 for key in groups]
            bars = axes.bar(places, rates, 0.92 * _BAR_WIDTH, color=colour, label=name)
            axes.bar_label(bars, fmt="{:.0f}", padding=2, fontsize=10)
            if client == "auto":
                speedups = [f"{rows[key].speedup:.1f}x" for key in groups]
                axes.bar_label(bars, speedups, padding=15, color=colour, fontsize=12, fontweight="bold")
        axes.set_title("SmolLM2-1.7B at Q4_K_M: tokens a second", loc="left", fontweight="bold", pad=28)
        axes.legend(ncols=3, frameon=False, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, borderpad=0.2)
        axes.set_xticks(range(len(groups)), list(groups.values()))
        axes.tick_params(length=0, pad=6)
        axes.set_yticks([])
        axes.margins(x=0.01, y=0.22)
        axes.spines[["left", "top", "right"]].set_visible(False)
        caption = f"Speedups are over the first bar. {len(requests)} greedy requests, {origin}."
        figure.supxlabel(caption, x=0.006, ha="left", fontsize=8.5, wrap=True)
        file = io.StringIO()
        figure.savefig(file, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    return file.getvalue()
