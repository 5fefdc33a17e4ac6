"""Draws the ratios that run.py wrote: python benchmarks/chart.py FIGURES.json docs/speed.svg"""

import argparse
import itertools
import json
from pathlib import Path

import matplotlib.pyplot as plt

AHEAD, LEVEL, BEHIND = "#1a7f5a", "#7d8794", "#c2571a"


def colour(ratio):
    return AHEAD if ratio >= 1.02 else LEVEL if ratio >= 0.98 else BEHIND


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    report = json.loads(arguments.figures.read_text())
    rows = [row for row in report["rows"] if row["ratio"]]
    sections = {key: list(group) for key, group in itertools.groupby(rows, lambda r: r["section"])}

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, panels = plt.subplots(
        len(sections),
        sharex=True,
        squeeze=False,
        height_ratios=[len(group) for group in sections.values()],
        figsize=(8, 1.5 + 0.22 * len(rows)),
        layout="constrained",
    )
    for (panel,), (title, group) in zip(panels, sections.items()):
        ratios = [round(row["ratio"], 2) for row in group]
        bars = panel.barh([row["case"] for row in group], ratios, color=list(map(colour, ratios)))
        panel.bar_label(bars, fmt="%.2f", padding=6)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(title.partition(",")[0], loc="left")
        panel.margins(x=0.12, y=0.02)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panel.set_xlabel(f"Speed over the best peer's\n{report['machine']}")
    figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
