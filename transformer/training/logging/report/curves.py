"""Draw the report's curves as SVG. Text from the user is never passed to Matplotlib to draw."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from transformer.training.logging.report.records import Points

# This is the palette of Okabe and Ito, whose colours colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")

_MAX_POINTS = 500
_STYLES: dict[str, dict[str, Any]] = {
    "line": {"linewidth": 1.3},
    "dots": {"linewidth": 1.3, "linestyle": "--", "marker": "o", "markersize": 3.5},
    "crosses": {"linestyle": "none", "marker": "x", "markersize": 7, "markeredgewidth": 1.6},
}


class Curve(NamedTuple):
    """One series of points in a chart. Its `style` is "line", "dots" or "crosses"."""

    points: Points
    colour: str
    style: str = "line"


def draw(
    curves: Sequence[Curve], name: str, is_logarithmic: bool = False, from_zero: bool = False
) -> str:
    """Return one chart of `curves` as an SVG element.

    The ids inside the SVG are derived from `name`, so each chart on a page needs a different name.
    """
    import matplotlib
    from matplotlib.figure import Figure  # Unlike pyplot, Figure does not look for a display.
    from matplotlib.ticker import EngFormatter, FormatStrFormatter, MaxNLocator, NullLocator

    with matplotlib.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 9, "text.usetex": False}
    ):
        figure = Figure(figsize=(4.4, 2.7))
        axes = figure.add_axes((0.16, 0.17, 0.81, 0.8))
        for points, colour, style in (curve for curve in curves if curve.points):
            updates, values = _downsample(points)
            style = "dots" if style == "line" and len(points) == 1 else style
            axes.plot(updates, values, color=colour, **_STYLES[style])
        if is_logarithmic:
            axes.set_yscale("log", base=2)
            axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        if from_zero:
            axes.set_ylim(0, 1.1 * max(axes.dataLim.y1, 1e-30))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlabel("update")
        axes.grid(color="#e6e6e6")
        axes.spines[["top", "right"]].set_visible(False)
        buffer = io.StringIO()
        figure.savefig(
            buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = buffer.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def _downsample(points: Points) -> tuple[np.ndarray, np.ndarray]:
    """Return the updates and the values of `points`, reduced to about `_MAX_POINTS` points.

    A long curve is cut into chunks. The lowest and the highest point of each chunk are kept, so
    that no spike is lost.
    """
    updates, values = np.array(points, float).T
    kept = np.arange(len(points))
    if len(points) > _MAX_POINTS:
        indices = [0, len(points) - 1]
        for chunk in np.array_split(kept, _MAX_POINTS // 2):
            indices += [chunk[values[chunk].argmin()], chunk[values[chunk].argmax()]]
        kept = np.unique(indices)
    return updates[kept], values[kept]
