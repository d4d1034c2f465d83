"""The SQL examples in docs/sql.md run as written, and relative links in the Markdown files resolve."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import sqlalchemy as sa

from tests.cluster import Cluster
from tests.db_helpers import NEGATIVE_TEXT, POSITIVE_TEXT, enqueue_and_score
from tests.doc_queries import run_documented_query

ROOT = Path(__file__).parent.parent
# Hidden directories are excluded, because .venv and .tools contain other projects' Markdown files.
MARKDOWN_PATHS = sorted([*ROOT.glob("*.md"), *ROOT.glob("[!.]*/**/*.md")])

CODE_BLOCK_PATTERN = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
# Inline links and images, HTML attributes, and reference definitions.
LINK_PATTERN = re.compile(r"""(?:\]\(|\b(?:src|href)="|^\[[^\]\n]+\]: +)([^\s)"]+)""", re.MULTILINE)


@pytest.fixture
def shop_cluster(local):
    rows = [
        (1, POSITIVE_TEXT, 5, "2026-03-02"),
        (2, NEGATIVE_TEXT, 5, "2026-03-08"),
        (3, f"{POSITIVE_TEXT} {POSITIVE_TEXT}", 4, "2026-03-09"),
    ]
    reviews = [
        {"id": review_id, "text": text, "metadata": {"product": "kettle", "rating": rating, "date": date}}
        for review_id, text, rating, date in rows
    ]
    enqueue_and_score(local, reviews, source="shop", keep_text=True)
    enqueue_and_score(local, reviews, source="other")
    return local


def test_example_queries_return_expected_rows(shop_cluster):
    weekly_rows = [
        (str(week), *columns) for week, *columns in run_documented_query(shop_cluster, "Weekly sentiment by product")
    ]
    assert weekly_rows == [("2026-03-02", "kettle", 2, 0.5), ("2026-03-09", "kettle", 1, 1)]
    worst_rows = run_documented_query(shop_cluster, "The worst reviews this week")
    assert (len(worst_rows), worst_rows[0][2]) == (3, NEGATIVE_TEXT)
    assert [row[0] for row in run_documented_query(shop_cluster, "Stars that disagree with the text")] == ["2"]
    shop_cluster.fetch_rows("CREATE TABLE reviews AS SELECT 1 AS id, 'c-1' AS customer UNION SELECT 2, 'c-2'")
    assert run_documented_query(shop_cluster, "A join to your own table") == [("c-2", 1)]


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_read_only_role_can_read_views_but_not_tables(shop_cluster):
    run_documented_query(shop_cluster, "Grant read-only access")
    analyst_url = shop_cluster.database_url.replace("postgres@", "analyst@")
    with Cluster(analyst_url, None, shop_cluster.working_directory) as analyst:
        assert len(run_documented_query(analyst, "Weekly sentiment by product")) == 2
        for statement in "SELECT * FROM scoreline_payloads", "DELETE FROM scoreline_outcomes":
            with pytest.raises(sa.exc.ProgrammingError, match="permission denied"):
                analyst.fetch_rows(statement)


def read_prose(path):
    return CODE_BLOCK_PATTERN.sub("", path.read_text())


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings in `path`. Duplicates get the suffixes -1, -2, ..."""
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    slug_counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return [f"{slug}-{index}" if index else slug for slug, count in slug_counts.items() for index in range(count)]


def find_broken_links(path):
    """Return the relative links in `path` whose file or anchor does not exist."""
    broken_links = []
    for link in LINK_PATTERN.findall(re.sub(r"`[^`]*`", "", read_prose(path))):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = path.parent / unquote(url.path) if url.path else path
        if not target.exists() or (url.fragment and url.fragment not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("path", MARKDOWN_PATHS, ids=lambda path: str(path.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(path):
    assert find_broken_links(path) == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    (tmp_path / "http.md").write_text("# A `worker's` limits\n## Usage\n## Usage\n```sh\n# comment\n```\n")
    path = tmp_path / "index.md"
    path.write_text(
        "# Index\n"
        "[a](#index) [`b`](http.md#a-workers-limits) [c](http.md#usage-1) [d](https://example.com/x) `[e](code.md)`\n"
        '[f](missing.md) [g](http.md#comment) [h](#usage) <img src="missing.png">\n'
        "[i]: reference.md\n"
    )
    assert find_broken_links(path) == ["missing.md", "http.md#comment", "#usage", "missing.png", "reference.md"]


def test_readme_links_to_every_docs_page():
    linked_paths = {urlsplit(link).path for link in LINK_PATTERN.findall(read_prose(ROOT / "README.md"))}
    assert {f"docs/{path.name}" for path in ROOT.glob("docs/*.md")} <= linked_paths
