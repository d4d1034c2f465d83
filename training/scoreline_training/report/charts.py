"""Render the report's charts with matplotlib, as inline SVG that follows the page's light or dark theme."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal
from xml.etree import ElementTree

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox
from numpy.typing import ArrayLike, NDArray

# matplotlib accepts only literal colours, so charts are drawn with placeholders that `_serialize_svg` replaces with the
# CSS variables of `page.html`.
SERIES_COLOR_COUNT = 6
_SERIES_COLORS = [f"#01000{index}" for index in range(SERIES_COLOR_COUNT)]
_TEXT_COLOR, _GRID_COLOR = "#020000", "#030000"
_CSS_COLOR_BY_PLACEHOLDER = {
    _TEXT_COLOR: "var(--muted)",
    _GRID_COLOR: "var(--border)",
    **{color: f"var(--series-{index})" for index, color in enumerate(_SERIES_COLORS)},
}

_POINTS_PER_INCH = 72
_CHART_SIZE, _EMBEDDING_MAP_SIZE = (440, 240), (900, 520)  # in SVG user units, which matplotlib treats as points
_STYLE = {
    # Words from the training data are written as escaped <text>, and never parsed as mathtext or converted to paths.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.family": "DejaVu Sans",  # bundled with matplotlib, so the layout does not depend on the installed fonts
    "font.size": 12,
    "text.color": _TEXT_COLOR,
    "axes.labelcolor": _TEXT_COLOR,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": _GRID_COLOR,
    "legend.frameon": False,
    "lines.linewidth": 2,
    "lines.markersize": 5,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.color": _TEXT_COLOR for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}


def render_epoch_curves(title: str, series: Mapping[str, Sequence[float]], y_format: str) -> Markup:
    """Plot one line per entry of `series`, against the epoch. `y_format` is a format specification such as ".1%"."""
    with _create_axes(title) as axes:
        for (name, values), color in zip(series.items(), _SERIES_COLORS, strict=False):
            axes.plot(range(1, len(values) + 1), values, "o-", color=color, label=name)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(f"{{x:z{y_format}}}")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(series), borderaxespad=0, handlelength=1)
        return _serialize_svg(axes, title)


def render_length_histogram(lengths: NDArray[np.int64], max_tokens: int | None) -> Markup:
    """Plot the distribution of token counts, and mark the truncation limit. The last bin includes all outliers."""
    title = "Review lengths"
    x_max = max(float(np.quantile(lengths, 0.99)), 10)
    if max_tokens and max_tokens < lengths.max():
        x_max = max(x_max, 1.1 * max_tokens)
    with _create_axes(title) as axes:
        bin_count = min(40, int(x_max))
        axes.hist(lengths.clip(max=x_max), bin_count, range=(0, x_max), color=_SERIES_COLORS[0], rwidth=0.9)
        if max_tokens and max_tokens <= x_max:
            axes.axvline(max_tokens, color=_SERIES_COLORS[1], label=f"truncated at {max_tokens:,}")
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, handlelength=1)
        axes.set(xlabel="tokens per review", ylabel="reviews")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            axis.set_major_formatter("{x:,.0f}")
        return _serialize_svg(axes, title)


def render_reliability_diagram(confidences: NDArray[np.float64], accuracies: NDArray[np.float64]) -> Markup:
    """Plot the accuracy of each calibration bin against its mean confidence."""
    title = "Calibration"
    diagonal = [min(0.5, *confidences, *accuracies), 1]
    with _create_axes(title) as axes:
        axes.plot(diagonal, diagonal, "--", color=_TEXT_COLOR, linewidth=1)
        axes.plot(confidences, accuracies, "o-", color=_SERIES_COLORS[0])
        axes.set(xlabel="confidence", ylabel="accuracy")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            axis.set_major_formatter("{x:.0%}")
        return _serialize_svg(axes, title)


def render_embedding_map(words: Sequence[str], coordinates: ArrayLike, label_indices: Sequence[int | None]) -> Markup:
    """Plot a marker with a tooltip for each word, coloured by its label index, or grey where that is None.

    A word is also written beside its marker, unless it would overlap a word that is earlier in `words`.
    """
    title, points = "Word embeddings", np.asarray(coordinates)
    colors = [_TEXT_COLOR if index is None else _SERIES_COLORS[index % SERIES_COLOR_COUNT] for index in label_indices]
    with _create_axes(title, _EMBEDDING_MAP_SIZE, layout=None) as axes:
        axes.set_position((0, 0, 0.88, 1))  # the right margin is for the rightmost words
        axes.set_axis_off()
        axes.margins(0.01, 0.03)
        tooltips: dict[str, list[str]] = {}
        for color in dict.fromkeys(colors):
            rows = [row for row, row_color in enumerate(colors) if row_color == color]
            group_id = f"markers-{len(tooltips)}"
            axes.plot(*points[rows].T, "o", color=color, alpha=0.4, markersize=4, markeredgewidth=0, gid=group_id)
            tooltips[group_id] = [words[row] for row in rows]
        axes.autoscale_view()
        occupied_boxes: list[Bbox] = []
        for word, point, color in zip(words, points.tolist(), colors, strict=True):
            text = axes.annotate(word, point, (4, -4), textcoords="offset points", color=color)
            if (box := text.get_window_extent().padded(2)).count_overlaps(occupied_boxes):
                text.remove()
            else:
                occupied_boxes.append(box)
        return _serialize_svg(axes, title, tooltips)


@contextmanager
def _create_axes(
    title: str, size: tuple[int, int] = _CHART_SIZE, layout: Literal["constrained"] | None = "constrained"
) -> Iterator[Axes]:
    """Yield the axes of a new figure. The user's matplotlibrc is ignored, so that the output is deterministic."""
    # Element ids are random without a salt. Salting with `title` also keeps them distinct between charts.
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": title}]), warnings.catch_warnings():
        # The browser renders the text with its own fonts, so a glyph that DejaVu Sans lacks is harmless.
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")
        width, height = size
        yield Figure((width / _POINTS_PER_INCH, height / _POINTS_PER_INCH), layout=layout).add_subplot()


def _serialize_svg(axes: Axes, title: str, tooltips: Mapping[str, Sequence[str]] | None = None) -> Markup:
    """Return the figure as an <svg> element for an HTML page. `tooltips` maps a group id to one text per marker."""
    figure, buffer = axes.get_figure(root=True), io.StringIO()
    assert figure
    figure.savefig(
        buffer, format="svg", transparent=True, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    root = ElementTree.fromstring(buffer.getvalue())
    for element in root.iter():
        # HTML needs no XML namespaces.
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        if style := element.get("style"):
            element.set(
                "style", re.sub(r"#\w{6}", lambda match: _CSS_COLOR_BY_PLACEHOLDER.get(match[0], match[0]), style)
            )
    for group in root.iter("g"):
        # Group ids such as "axes_1" would be repeated in every chart of the page.
        if texts := (tooltips or {}).get(group.attrib.pop("id", "")):
            for marker, text in zip(list(group.iter("use")), texts, strict=True):
                ElementTree.SubElement(marker, "title").text = text
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": title}
    return Markup(ElementTree.tostring(root, encoding="unicode"))
