"""Draw the lead over llama.cpp from the results of benchmarks.compare, one panel a model.

    python -m benchmarks.plot_speed benchmarks/results/speed.json docs/speed.svg

It needs matplotlib: pip install --group benchmarks
"""

import argparse
from pathlib import Path
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.charts import COLORS, save, style_panel
from benchmarks.records import read_records
from benchmarks.rows import RATE, ROWS, Result


def draw_panel(axes: Axes, results: list[Result]) -> None:
    for result in results:
        row, ratios = ROWS[result.row], result.ratios
        leads = [min(ratios), median(ratios), max(ratios)]
        if row.unit != RATE:  # less is better
            leads = [1 / ratio for ratio in reversed(leads)]
        least, lead, most = leads
        spread = [[lead - least], [most - lead]]
        bar = axes.barh(str(row), lead, 0.6, xerr=spread, color=COLORS["nibblelm"], ecolor="0.2")
        axes.bar_label(bar, [f"{lead:.2f}"], padding=4, fontsize=9)
    style_panel(axes, results[0].model)
    axes.axvline(1, color=COLORS["llama.cpp"])
    axes.margins(x=0.1)
    axes.invert_yaxis()


def draw(results: list[Result]) -> Figure:
    models: dict[str, list[Result]] = {result.model: [] for result in results}
    for result in sorted(results, key=lambda result: [*ROWS].index(result.row)):
        models[result.model].append(result)
    heights = [len(own) for own in models.values()]
    figure = Figure(figsize=(7.2, 0.3 * sum(heights) + 0.5 * len(models) + 0.7), layout="tight")
    panels = figure.subplots(len(models), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, own in zip(panels, models.values(), strict=True):
        draw_panel(axes, own)
    panels[-1].set_xlabel("Times faster or smaller than llama.cpp (median and range)")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.plot_speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("results", type=Path, help="as benchmarks.compare writes them")
    parser.add_argument("output", type=Path, help="an .svg or .png file")
    args = parser.parse_args()
    save(draw(read_records(args.results, Result)), args.output)


if __name__ == "__main__":
    main()
