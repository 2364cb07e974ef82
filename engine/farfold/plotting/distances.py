"""Plot of the distributions of nearest-neighbour distances."""

from collections.abc import Mapping
from itertools import chain, cycle, repeat

import numpy as np
from matplotlib.figure import Figure

from farfold.plotting.style import GRAY, SERIES_COLORS, LegendEntry, add_legend, create_subplots
from farfold.space.units import choose_distance_unit
from farfold_kernels.arrays import Array

# The colour, line style and line width of the domain-to-sample curve and of the sample-to-sample curve.
_REFERENCE_STYLES = [("black", "-", 2.8), (GRAY, ":", 1.5)]


def plot_distance_distributions(distances_by_label: Mapping[str, Array]) -> Figure:
    """Plot the empirical cumulative distribution of each array of distances in metres.

    The first array must hold the domain-to-sample distances, and the second the sample-to-sample distances.
    """
    probabilities = np.linspace(0, 1, 401)
    quantiles_by_label = {
        label: np.quantile(distances, probabilities, method="inverted_cdf")
        for label, distances in distances_by_label.items()
    }
    # Index -5 is the 99th percentile, so outliers do not determine the axis limit.
    max_distance = max(quantiles[-5] for quantiles in quantiles_by_label.values()) or 1.0
    unit = choose_distance_unit(max_distance)
    figure, (axes,) = create_subplots(1, width=7.5)
    styles = chain(_REFERENCE_STYLES, zip(cycle(SERIES_COLORS), cycle(["-", "--"]), repeat(1.4)))
    entries = []
    for (label, quantiles), (color, linestyle, linewidth) in zip(quantiles_by_label.items(), styles, strict=False):
        (line,) = axes.plot(
            quantiles / unit.meters, probabilities, color=color, linestyle=linestyle, linewidth=linewidth
        )
        entries.append(LegendEntry(line, label))
    axes.set(
        xlabel=f"Distance to the nearest training sample ({unit.symbol})", ylabel="Cumulative fraction", ylim=(0, 1.01)
    )
    axes.set_xlim(0, max_distance / unit.meters)
    add_legend(axes, entries, loc="lower right")
    return figure
