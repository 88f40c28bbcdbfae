"""Draws docs/guess_vs_full.png from the sweep's report: python benchmarks/figure.py runs/guess_vs_full"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from cdplugin.runs.record import RunRecord

COLORS = {"ERM": "#59616e", "GuessCDA": "#d55e00", "FullCDA": "#0072b2"}
TONES = {
    "negative\n(dislikes)": "straightforward_sentiment:dislike",
    "positive\n(likes)": "straightforward_sentiment:like",
    "positive\n(sarcastic,\ndislikes)": "sarcastic_sentiment:dislike",
    "neutral\n(sarcastic,\nlikes)": "sarcastic_sentiment:like",
}


def draw(folder: Path, target: Path) -> None:
    runs = [RunRecord.read(path.parent) for path in folder.glob("*/results.json")]
    plain = [run for run in runs if not run.config.given_options("algorithm_kwargs")]
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    for axes, label in zip(figure.subplots(1, 2, sharey=True), ("unhelpful", "helpful"), strict=True):
        for i, (name, color) in enumerate(COLORS.items()):
            own = [run.splits["test"] for run in plain if run.config.algorithm == name]
            means = [
                np.mean([s["acc_by_group"][f"y:{label}_reviewer:{group}"] for s in own]) for group in TONES.values()
            ]
            bars = axes.bar(np.arange(4) + 0.27 * (i - 1), means, 0.25, color=color, label=name)
            axes.bar_label(bars, fmt="%.2f", fontsize=7.5)
        axes.set_xticks(range(4), TONES, fontsize=9)
        axes.set(title=f"{label.capitalize()} reviews, by tone", ylim=(0, 1.06))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("test accuracy")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(__file__).parent.parent / "docs/guess_vs_full.png")
