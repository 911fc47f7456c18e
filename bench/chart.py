"""Draws the README's chart from the latest `make bench`: `python bench/chart.py PICTURE`."""

import json
import sys

from conftest import RESULTS
from matplotlib.figure import Figure

tables = json.loads((RESULTS / "results.json").read_text())
rows = sorted(tables["LLVM mode"] + tables["Jobs"], key=lambda row: row["ratio"])
figure = Figure(figsize=(7, 4.8), layout="constrained")
axes = figure.subplots()
bars = axes.barh([row["workload"] for row in rows], [row["ratio"] for row in rows], color="#3b6ea5")
axes.bar_label(bars, [f"{row['ratio']:.1f}× {row['fastest peer']}" for row in rows], padding=4)
axes.axvline(1, color="black", linewidth=1)
axes.set(xlabel="speed of LLVM mode, as a multiple of the fastest peer's")
axes.margins(x=0.2)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[1], dpi=130)
