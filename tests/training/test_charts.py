import re
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from scoreline_training.report import charts

WORDS = ["$x^2$", r"$\undefined{$", "<script>&", "#010000", "很好", "फ़िल्म"]
RENDERERS = {
    "curves": lambda: charts.render_epoch_curves("loss", {"training": [0.9, 0.4], "held-out": [0.8, 0.5]}, ".2f"),
    "one epoch": lambda: charts.render_epoch_curves("accuracy", {"training": [1.0], "held-out": [1.0]}, ".1%"),
    "histogram": lambda: charts.render_length_histogram(np.arange(1, 500), 300),
    "constant lengths": lambda: charts.render_length_histogram(np.full(20, 3), None),
    "reliability": lambda: charts.render_reliability_diagram(np.array([0.6, 0.9]), np.array([0.4, 1.0])),
    "embeddings": lambda: charts.render_embedding_map(WORDS, np.arange(12).reshape(6, 2), [0, 1, None, 7, 0, None]),
}


@pytest.mark.parametrize("name", RENDERERS)
def test_chart_is_deterministic_regardless_of_matplotlib_settings(name):
    expected = RENDERERS[name]()
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path", "figure.dpi": 300}):
        assert RENDERERS[name]() == expected


@pytest.mark.parametrize("name", RENDERERS)
def test_chart_has_no_metadata_and_takes_every_color_from_the_page(name):
    svg = RENDERERS[name]()
    assert not re.search(r"https?:|<metadata|<\?xml|\d{4}-\d\d-\d\d", svg)
    elements = list(ElementTree.fromstring(svg).iter())
    styles = " ".join(element.get("style", "") for element in elements)
    assert "var(--series-0)" in styles
    assert "#" not in styles
    assert all("fill: var(" in element.get("style") for element in elements if element.tag == "text")


@pytest.mark.filterwarnings("error")
def test_words_are_rendered_as_literal_text_with_tooltips():
    svg = RENDERERS["embeddings"]()
    root = ElementTree.fromstring(svg)
    assert [text.text for text in root.iter("text")] == WORDS
    assert sorted(title.text for title in root.iter("title")) == sorted(WORDS)
    assert "<script" not in svg


def test_overlapping_word_keeps_only_its_tooltip():
    svg = charts.render_embedding_map(["first", "second", "third"], [[0, 0], [0.001, 0], [1, 1]], [None] * 3)
    root = ElementTree.fromstring(svg)
    assert [text.text for text in root.iter("text")] == ["first", "third"]
    assert [title.text for title in root.iter("title")] == ["first", "second", "third"]
