"""The plot of accuracy against cost, which `tools.benchmarks.headline` draws."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter


def draw_accuracy_plot(points, highlighted_name, output_path):
    """Write an SVG file. `points` maps each system to its CPU ms per query and micro average precision."""
    axes = (figure := Figure((6.4, 3.4), layout="constrained")).subplots()
    for index, (name, (cpu_ms, precision)) in enumerate(points.items()):
        color = "#15703a" if name == highlighted_name else "#57606e"
        axes.scatter(cpu_ms, precision, 50, color, zorder=2)
        offset = (8, 4 if index % 2 else -11)  # The hashes nearly coincide.
        axes.annotate(name, (cpu_ms, precision), offset, textcoords="offset points", color=color)
    costs = [cpu_ms for cpu_ms, _ in points.values()]
    axes.set(xscale="log", xlim=(min(costs) / 1.5, max(costs) * 2), ylim=(0, 104))
    axes.set(
        xlabel="Mean CPU ms per query (log scale)", ylabel="Micro average precision\nwithout siblings, %"
    )
    axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e5e7eb")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "accuracy"}):
        figure.savefig(output_path, metadata={"Date": None, "Creator": None})
