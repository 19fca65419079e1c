"""Draw KL against file size from the results of benchmarks.quality, one panel a model.

    python -m benchmarks.plot_quality benchmarks/results/quality.json docs/quality.svg

It needs matplotlib: pip install --group benchmarks
"""

import argparse
import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.charts import COLORS, save, style_panel
from benchmarks.quality import Result
from benchmarks.records import read_records

MARKERS = {"nibblelm": "o", "llama.cpp": "s"}


def overlap(one: Result, other: Result) -> bool:
    """Whether their labels would, and so should be one."""
    is_level = math.isclose(one.kl, other.kl, rel_tol=0.15)
    return is_level and math.isclose(one.bytes, other.bytes, rel_tol=0.02)


def draw_panel(axes: Axes, results: list[Result]) -> None:
    sizes = [result.bytes / 1e6 for result in results]
    edge = max(sizes) - (max(sizes) - min(sizes)) / 4
    for result, size in zip(results, sizes, strict=True):
        style = {"color": COLORS[result.engine], "marker": MARKERS[result.engine]}
        axes.plot(size, result.kl, linestyle="", label=result.engine, **style)
        close = [it for it in results if overlap(it, result)]
        if result is not close[-1]:
            continue
        is_left = size <= edge  # labels point inwards, so that they stay in the panel
        axes.annotate(
            " / ".join(it.label for it in close),
            (size, result.kl),
            xytext=(7 if is_left else -7, 0),
            textcoords="offset points",
            ha="left" if is_left else "right",
            va="center",
            color=style["color"],
            fontsize=9,
        )
    style_panel(axes, results[0].model)
    axes.set(xlabel="File size (MB)", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.margins(0.1)
    axes.grid(color="0.92")


def draw(results: list[Result]) -> Figure:
    models: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: result.bytes):
        models.setdefault(result.model, []).append(result)
    figure = Figure(figsize=(4.2 * len(models), 3.9), layout="constrained")
    [panels] = figure.subplots(1, len(models), sharey=True, squeeze=False)
    for axes, own in zip(panels, models.values(), strict=True):
        draw_panel(axes, own)
    panels[0].set_ylabel("KL from the float model (nats)")
    engines = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(handles=engines.values(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.plot_quality",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("results", type=Path, help="as benchmarks.quality writes them")
    parser.add_argument("output", type=Path, help="an .svg or .png file")
    parser.add_argument("--text", metavar="NAME", help="which text's (default: the first result's)")
    args = parser.parse_args()
    results = read_records(args.results, Result)
    chosen = [result for result in results if result.text == (args.text or results[0].text)]
    if not chosen:
        parser.error(f"{args.results} has no results for that text")
    save(draw(chosen), args.output)


if __name__ == "__main__":
    main()
