"""Line plots, and graphs of boxes and arrows, from plain data. They need the `plot` extra."""

import itertools
from collections.abc import Mapping, Sequence
from os import PathLike
from statistics import fmean
from typing import Any, NamedTuple

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.optional import require

Curve = Sequence[tuple[float, float]]
MAX_BOXES = 300
# In inches. The font is monospaced, so a text's width follows from its length.
_LETTER, _MARGIN, _HEIGHT, _ROW, _GAP = 0.076, 0.3, 0.5, 0.9, 0.3
_LONGEST_TEXT = 60


def plot_curves(path: str | PathLike[str], curves: Mapping[str, Curve], x: str, y: str) -> None:
    """Draw each named list of (x, y) points, as PNG or SVG by the ending of `path`."""
    # A Figure made without pyplot touches no global state and needs no display.
    figure = require("matplotlib.figure", "Plotting").Figure((7, 4), 120, layout="constrained")
    axes = figure.subplots()
    drawn = {name: points for name, points in curves.items() if points}
    lines = [
        axes.plot(*zip(*points, strict=True), marker="o" if len(points) <= 30 else None)[0]
        for points in drawn.values()
    ]
    # A long legend would cover the curves, so it goes beside them.
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(lines) > 5 else {}
    legend = axes.legend(lines, list(drawn), **beside)
    for label in axes.set_xlabel(x), axes.set_ylabel(y), *legend.get_texts():
        label.set_parse_math(False)  # A "$" in a user's name is a dollar sign.
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)
    _save(figure, path)


def _save(figure: Any, path: str | PathLike[str]) -> None:
    """Write a matplotlib Figure, or say why that failed."""
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise ZeroPointError(f"Can't write the plot {path}: {error}") from error


class Box(NamedTuple):
    """Two lines of text, with an arrow from each of `sources`, the indices of earlier boxes."""

    title: str
    detail: str
    sources: Sequence[int]
    shaded: bool = False


def plot_graph(path: str | PathLike[str], boxes: Sequence[Box]) -> None:
    """Draw the boxes, as PNG or SVG by the ending of `path`."""
    if len(boxes) > MAX_BOXES:
        raise ZeroPointError(
            f"This graph has {len(boxes):,} nodes, and a picture can show {MAX_BOXES}. Draw a part."
        )
    layout = _Layout(boxes)
    left = min(x - width / 2 for x, width in zip(layout.x, layout.widths, strict=True)) - _GAP
    right = max(x + width / 2 for x, width in zip(layout.x, layout.widths, strict=True)) + _GAP
    depth = (max(layout.rows) + 1) * _ROW
    figure = require("matplotlib.figure", "Plotting").Figure((right - left, depth), 110)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(depth - _ROW / 2, -_ROW / 2))
    axes.set_axis_off()
    for index, box in enumerate(boxes):
        _draw_box(axes, box, layout.x[index], layout.rows[index] * _ROW, layout.widths[index])
    for route in layout.routes:
        _draw_arrow(axes, [(layout.x[node], layout.rows[node] * _ROW) for node in route])
    _save(figure, path)


class _Layout:
    """A layered layout. An arrow gets a dummy node in each row it crosses, to avoid the boxes."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self.rows = _rows(boxes)
        self.widths = [_LETTER * max(map(len, _lines(box))) + _MARGIN for box in boxes]
        self.routes = [
            [source, *map(self._bend, range(self.rows[source] + 1, self.rows[index])), index]
            for index, box in enumerate(boxes)
            for source in dict.fromkeys(box.sources)
        ]
        self.x = [0.0] * len(self.rows)
        above: list[list[int]] = [[] for _ in self.rows]
        below: list[list[int]] = [[] for _ in self.rows]
        for upper, lower in itertools.chain.from_iterable(map(itertools.pairwise, self.routes)):
            above[lower].append(upper)
            below[upper].append(lower)
        levels: list[list[int]] = [[] for _ in range(max(self.rows) + 1)]
        for node, row in enumerate(self.rows):
            levels[row].append(node)
        for order, neighbours in [(levels, above), (levels[::-1], below)] * 2 + [(levels, above)]:
            for level in order:
                self._place(level, neighbours)

    def _bend(self, row: int) -> int:
        self.rows.append(row)
        self.widths.append(0.0)
        return len(self.rows) - 1

    def _place(self, level: list[int], neighbours: list[list[int]]) -> None:
        """Put each node near the middle of its neighbours, without overlap."""
        wanted = {node: fmean(self.x[n] for n in neighbours[node] or [node]) for node in level}
        level.sort(key=wanted.__getitem__)
        edge = -float("inf")
        for node in level:
            self.x[node] = max(wanted[node], edge + _GAP + self.widths[node] / 2)
            edge = self.x[node] + self.widths[node] / 2
        drift = fmean(self.x[node] - wanted[node] for node in level)
        for node in level:
            self.x[node] -= drift


def _rows(boxes: Sequence[Box]) -> list[int]:
    """Each box lies below its sources. One that has none lies just above its first reader."""
    rows: list[int] = []
    for box in boxes:
        rows.append(max((rows[source] + 1 for source in box.sources), default=0))
    for index, box in enumerate(boxes):
        readers = [row for row, other in zip(rows, boxes, strict=True) if index in other.sources]
        if readers and not box.sources:
            rows[index] = min(readers) - 1
    return rows


def _lines(box: Box) -> list[str]:
    texts = (" ".join(text.split()) for text in (box.title, box.detail))
    return [text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…" for text in texts]


def _draw_box(axes: Any, box: Box, x: float, y: float, width: float) -> None:
    patch = require("matplotlib.patches", "Plotting").FancyBboxPatch(
        (x - width / 2, y - _HEIGHT / 2), width, _HEIGHT, "round,pad=0,rounding_size=0.08"
    )
    patch.set(facecolor="#fdf0d5" if box.shaded else "#e3eefa", edgecolor="#44546a")
    axes.add_patch(patch)
    for text, offset, weight in zip(_lines(box), (-0.1, 0.11), ("bold", "normal"), strict=True):
        style = {"family": "monospace", "size": 9, "weight": weight, "parse_math": False}
        axes.text(x, y + offset, text, ha="center", va="center", **style)


def _draw_arrow(axes: Any, centres: list[tuple[float, float]]) -> None:
    points = [(x, y + side * _HEIGHT / 2) for x, y in centres for side in (-1, 1)][1:-1]
    if len(points) > 2:
        axes.plot(*zip(*points[:-1], strict=True), color="#44546a", linewidth=1)
    style = {"arrowstyle": "-|>", "color": "#44546a", "shrinkA": 0, "shrinkB": 1, "linewidth": 1}
    axes.annotate("", points[-1], points[-2], arrowprops=style)
