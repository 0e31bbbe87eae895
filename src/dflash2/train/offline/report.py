"""The metrics log and the learning curve."""

import io
import json
from pathlib import Path

from dflash2.util.atomic import write_atomically

Metrics = list[dict[str, float]]


def write_metrics(folder: Path, metrics: Metrics) -> None:
    write_atomically(folder / "metrics.jsonl", "".join(json.dumps(entry) + "\n" for entry in metrics))


def write_curve(folder: Path, metrics: Metrics) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.4), layout="constrained")
    panels = {"loss": "Training loss", "acceptance": "Held-out acceptance (tokens a pass)"}
    for axes, (key, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        entries = [entry for entry in metrics if key in entry]
        axes.plot([entry["seconds"] / 60 for entry in entries], [entry[key] for entry in entries], marker=".")
        axes.set(title=title, xlabel="Minutes", xlim=(0, None))
        axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    write_atomically(folder / "curve.png", picture.getvalue())
