"""Shadow jobs, and comparison of two models' results for the same reviews."""

import json
import random
from collections import Counter

import pytest

import scoreline
from scoreline.db import comparison, pruning
from scoreline.errors import InputError, JobError, KeyConflictError
from scoreline.registry.comparison import resolve_comparison_side
from tests.db_helpers import NEGATIVE_TEXT, POSITIVE_TEXT, enqueue_and_score, enqueue_reviews, generate_random_reviews
from tests.tiny_models import write_tiny_model

LABELS = ("negative", "positive")


@pytest.fixture(scope="module")
def inverted_model(tmp_path_factory):
    """A model with swapped labels, which scores positive text as negative."""
    return write_tiny_model(tmp_path_factory.mktemp("inverted") / "model", labels=LABELS[::-1], name="inverted")


def compare_models(cluster, first="default", second="inverted", **options):
    database = cluster.database
    return comparison.compare_results(
        database, *(resolve_comparison_side(database, name) for name in (first, second)), **options
    )


def test_shadow_job_is_excluded_from_latest_and_can_be_erased_or_pruned(local, inverted_model):
    reviews = [{"id": name, "text": POSITIVE_TEXT} for name in "ab"]
    enqueue_and_score(local, reviews, source="shop", key="real")
    before = local.fetch_rows("SELECT * FROM scoreline_latest ORDER BY review_id")
    shadow_reviews = [reviews[0] | {"version": 9}, {"id": "b", "text": ""}, {"id": "c", "text": POSITIVE_TEXT}]
    shadow = enqueue_and_score(local, shadow_reviews, inverted_model, source="shop", key="trial", shadow=True)
    assert local.fetch_rows("SELECT * FROM scoreline_latest ORDER BY review_id") == before
    assert [job.shadow for job in local.client.jobs()] == [True, False]
    assert (
        enqueue_reviews(local, shadow_reviews, inverted_model, source="shop", key="trial", shadow=True).id == shadow.id
    )
    with pytest.raises(KeyConflictError, match="that is a shadow job"):
        enqueue_reviews(local, shadow_reviews, inverted_model, source="shop", key="trial")
    with pytest.raises(KeyConflictError, match="that is not a shadow job"):
        enqueue_reviews(local, reviews, source="shop", key="real", shadow=True)
    with pytest.raises(InputError, match="shadow must be true or false"):
        local.client.submit(reviews, shadow="no")
    assert local.client.forget("a", source="shop") == 2
    assert pruning.prune_history(local.database, 0) == (2, 1)
    assert local.fetch_rows("SELECT * FROM scoreline_latest") == before[1:]


@pytest.mark.parametrize("shadow_count", [600, 100], ids=["all", "subset"])
def test_comparison_matches_the_results_of_both_scorers(local, tmp_path, shadow_count):
    three_label_model = write_tiny_model(tmp_path / "model", labels=("negative", "neutral", "positive"), name="three")
    reviews = generate_random_reviews(600, words=4)
    reviews[:3] = [
        {"id": "x", "text": ""},
        {"id": "y", "text": "Wonderful, superb."},
        {"id": "z", "text": "It was okay."},
    ]
    # Superseded by the next job.
    enqueue_and_score(local, [review | {"text": NEGATIVE_TEXT} for review in reviews], source="shop")
    enqueue_and_score(local, reviews, source="shop")
    enqueue_and_score(local, [review | {"text": POSITIVE_TEXT} for review in reviews], source="app")
    reviews = reviews[:shadow_count]
    enqueue_and_score(
        local,
        random.Random(0).sample(reviews, shadow_count),
        three_label_model,
        source="shop",
        shadow=True,
        keep_text=True,
    )
    first, second = (scoreline.Scorer(model).score(reviews) for model in (None, three_label_model))
    pairs = list(zip(first.labels, second.labels, strict=True))
    probability_sums = first.probabilities.max(axis=1) + second.probabilities.max(axis=1)
    disagreement_indices = [index for index, (a, b) in enumerate(pairs) if a and b and a != b]

    result = compare_models(local, second="three", limit=5)
    assert {(a, b): count for a, b, count in result.cells} == Counter(pairs)
    assert (
        result.compared_count
        == sum(None not in pair for pair in pairs)
        == result.agreed_count + len(disagreement_indices)
    )
    assert [row.first_probability + row.second_probability for row in result.top_disagreements] == pytest.approx(
        sorted(probability_sums[disagreement_indices], reverse=True)[:5], abs=1e-5
    )
    expected_by_id = {review["id"]: (review["text"], *pair) for review, pair in zip(reviews, pairs, strict=True)}
    assert all(
        (row.text, row.first_label, row.second_label) == expected_by_id[row.review_id]
        for row in result.top_disagreements
    )


def test_only_the_same_version_in_the_same_source_is_compared(local, inverted_model):
    def build_review(name, version):
        return {"id": name, "text": POSITIVE_TEXT, "version": version}

    enqueue_and_score(
        local,
        [
            build_review("a", 2),
            build_review("a", None),
            build_review("a", 1),
            build_review("b", 2),
            build_review("c", None),
        ],
        source="shop",
    )
    enqueue_and_score(
        local,
        [build_review("a", 2), build_review("b", 1), build_review("c", None)],
        inverted_model,
        source="shop",
        shadow=True,
    )
    (
        enqueue_and_score(local, [build_review("a", 2)], source="app"),
        enqueue_and_score(local, [build_review("a", 2)], inverted_model, source="app"),
    )
    enqueue_and_score(local, [build_review("d", 1)]), enqueue_and_score(local, [build_review("d", 1)], inverted_model)
    result = compare_models(local)
    assert (result.cells, result.version_mismatch_count) == ([("positive", "negative", 3)], 1)
    assert [row[:2] for row in result.top_disagreements] == [("shop", "a"), ("shop", "c"), ("app", "a")]
    assert [
        compare_models(local, source="app").compared_count,
        compare_models(local, None, "job:2", limit=0).compared_count,
    ] == [
        1,
        2,
    ]
    with pytest.raises(InputError, match="No review of the source 'web'"):
        compare_models(local, source="web")
    with pytest.raises(InputError, match="Both sides are"):
        compare_models(local, None, "default")
    with pytest.raises(JobError, match="no job 99"):
        compare_models(local, "job:99")


def test_jobs_are_paired_by_id_or_by_position_without_ids(local, inverted_model):
    enqueue_and_score(local, [NEGATIVE_TEXT, {"id": "1", "text": POSITIVE_TEXT}, {"id": "b", "text": NEGATIVE_TEXT}])
    enqueue_and_score(
        local,
        [POSITIVE_TEXT, {"id": "b", "text": POSITIVE_TEXT}, {"id": "1", "text": NEGATIVE_TEXT}, POSITIVE_TEXT],
        inverted_model,
        source="trial",
    )
    assert compare_models(local, "job:1", "job:2").cells == [("negative", "negative", 2), ("positive", "positive", 1)]
    with pytest.raises(InputError, match="name two jobs"):
        compare_models(local)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_one_file_scored_twice_is_compared_without_a_source_or_ids(local, inverted_model):
    (local.working_directory / "reviews.txt").write_text(f"{POSITIVE_TEXT}\x1b[2J\nWonderful, superb.\n")
    enqueue_and_score(local, [POSITIVE_TEXT, "Wonderful, superb."])
    assert (
        "Shadow job 2"
        in local.run_cli("score", "reviews.txt", "--model", inverted_model, "--shadow", "--keep-text").stderr
    )
    process = local.run_cli("models", "compare", inverted_model)
    assert "Comparing jobs 1 and 2" in process.stderr
    assert "agree on 0 of the 1 reviews that both scored (0.00%)" in process.stdout
    assert "A \\ B     negative  (rejected)\npositive  1         1\n" in process.stdout
    assert f"{POSITIVE_TEXT}\\x1b[2J" in process.stdout
    fields = json.loads(local.run_cli("models", "compare", "job:1", "job:2", "--json").stdout)
    assert (fields["agreement"], fields["second"]["model_name"], fields["widest"][0]["review_id"]) == (
        0,
        "inverted",
        "1:1",
    )
