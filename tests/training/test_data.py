import shutil

import numpy as np
import pytest

from scoreline.errors import InputError
from scoreline_schema.string_array import StringArray
from scoreline_training.data.corpus import Corpus
from scoreline_training.data.examples import DatasetSource, read_examples
from scoreline_training.data.splits import split_corpus
from scoreline_training.metrics import compute_mcnemar_p_value, compute_metrics
from tests.tiny_models import build_tiny_vocabulary
from tests.training.reviews import write_csv


def get_row_labels(examples):
    return [examples.labels[label_index] for label_index in examples.label_indices if label_index >= 0]


def read_csv_examples(tmp_path, header, rows, **columns):
    column_options = {f"{name}_column": column for name, column in columns.items()}
    return read_examples(DatasetSource(write_csv(tmp_path / "reviews.csv", header, rows), **column_options), "train")


def build_corpus(texts, label_indices):
    return Corpus.from_lengths(
        np.concatenate(texts).astype(np.int32), np.array(list(map(len, texts))), np.eye(2)[label_indices]
    )


@pytest.mark.parametrize("archive_format", [None, "gztar", "zip"])
def test_aclimdb_reads_only_the_requested_split(tmp_path, archive_format):
    files = {
        "train/pos/0_9.txt": "fine",
        "train/neg/0_2.txt": "poor",
        "train/unsup/0_0.txt": "unrated",
        "train/urls_pos.txt": "not a review",
        "train/labeledBow.feat": "not a review",
        "test/pos/0_10.txt": "superb",
    }
    path = tmp_path / "aclImdb"
    for name, text in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    if archive_format:
        path = tmp_path / shutil.make_archive(tmp_path / "aclImdb_v1", archive_format, tmp_path, "aclImdb")
    train = read_examples(DatasetSource(path), "train")
    assert train.texts.tolist() == [b"poor", b"fine", b"unrated"]
    assert (get_row_labels(train), train.ratings[:2].tolist()) == (["negative", "positive"], [2, 9])
    assert read_examples(DatasetSource(path), "test").texts.tolist() == [b"superb"]


def test_directory_names_become_labels(tmp_path):
    for name, text in {
        "price/a.txt": "\ufeffdear",
        "post/b.txt": "late",
        ".git/c.txt": "no",
        "README.txt": "no",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    examples = read_examples(DatasetSource(tmp_path), "train")
    assert (examples.texts.tolist(), get_row_labels(examples)) == ([b"late", b"dear"], ["post", "price"])
    (tmp_path / "post/b.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(InputError, match=r"post/b\.txt is not valid UTF-8"):
        read_examples(DatasetSource(tmp_path), "train")


def test_corrupt_archive_raises_input_error(tmp_path):
    (tmp_path / "aclImdb.tar.gz").write_bytes(b"half a download")
    with pytest.raises(InputError, match="Cannot read"):
        read_examples(DatasetSource(tmp_path / "aclImdb.tar.gz"), "train")


@pytest.mark.parametrize("spellings", [("0", "1"), ("0.0", "1.0"), ("neg", "POS"), ("Negative", " positive ")])
def test_common_label_spellings_are_normalized(tmp_path, spellings):
    examples = read_csv_examples(
        tmp_path, ["Review", "Sentiment"], [("poor", spellings[0]), ("fine", spellings[1]), ("hm", "")]
    )
    assert get_row_labels(examples) == ["negative", "positive"]
    assert examples.label_indices[2] == -1


@pytest.mark.parametrize("stars", [(1, 2, 3, 4, 5), (1, 4, 6, 7, 10), (0, 0, "n/a", 1, 1), (1.0, 2.0, "", 3.5, 4.0)])
def test_labels_are_derived_from_ratings_except_mid_scale(tmp_path, stars):
    examples = read_csv_examples(tmp_path, ["text", "rating"], [("words", rating) for rating in stars])
    assert get_row_labels(examples) == ["negative", "negative", "positive", "positive"]


def test_explicit_columns_override_detection(tmp_path):
    header, rows = ["said", "label", "topic", "points"], [("late", "x", "post", 1), ("cheap", "y", "price", 5)]
    assert get_row_labels(read_csv_examples(tmp_path, header, rows, text="said", label="Topic")) == ["post", "price"]
    assert get_row_labels(read_csv_examples(tmp_path, header, rows, text="said", rating="points")) == [
        "negative",
        "positive",
    ]


@pytest.mark.parametrize(
    ("header", "columns", "message"),
    [
        (["text", "other"], {}, "--label-column"),
        (["text", "label"], {"label": "mood"}, 'no column called "mood"'),
        (["words", "label"], {}, "--text-column"),
        (["text", "label"], {}, "no row with a label"),
    ],
)
def test_error_identifies_the_missing_column(tmp_path, header, columns, message):
    with pytest.raises(InputError, match=message):
        read_csv_examples(tmp_path, header, [("fine", "")], **columns)


def test_split_keeps_duplicates_and_subjects_in_one_set():
    rng = np.random.default_rng(0)
    subjects = np.arange(600) // 6
    texts = [[*rng.integers(1, 20, 15), *[100 + subject] * 3] for subject in subjects]
    texts += [list(rng.integers(1, 20, 15)) for _ in range(100)] * 2
    label_indices = np.concatenate([subjects % 2, np.arange(200) % 2])
    training, held_out = split_corpus(build_corpus(texts, label_indices), 0.15, seed=0)
    assert all(0.08 < (label_indices[held_out] == label_index).sum() / 400 < 0.2 for label_index in (0, 1))
    assert len({tuple(texts[row]) for row in held_out}) == len(held_out)
    assert not {tuple(texts[row]) for row in held_out} & {tuple(texts[row]) for row in training}
    assert set(np.bincount(subjects[held_out[held_out < 600]])) == {0, 6}


@pytest.mark.parametrize("seed", range(5))
def test_split_shares_no_group_or_duplicate_between_sets(seed):
    rng = np.random.default_rng(seed)
    texts = [rng.integers(1, 30, rng.integers(1, 4)) for _ in range(500)]
    groups, label_indices = rng.integers(40, size=500), (rng.random(500) < 0.1).astype(int)
    training, held_out = split_corpus(build_corpus(texts, label_indices), 0.2, seed, groups)
    assert set(label_indices[held_out]) == set(label_indices[training]) == {0, 1}
    assert not set(groups[training]) & set(groups[held_out])
    assert not {tuple(texts[row]) for row in held_out} & {tuple(texts[row]) for row in training}


def test_long_texts_are_split_into_sentences_with_the_same_target():
    vocabulary = build_tiny_vocabulary([".", "!"])
    tokens = vocabulary.encode_texts(
        StringArray.from_bytes([b"good. fine", b"it is bad!! the film is awful. poor", b"great."])
    )
    is_sentence_end = np.arange(len(vocabulary)) >= len(vocabulary) - 2
    passages = Corpus.from_lengths(tokens.ids, tokens.lengths, np.eye(2)[[1, 0, 1]]).split_into_sentences(
        is_sentence_end, short_tokens=3
    )
    assert (passages.lengths.tolist(), passages.label_indices.tolist()) == ([3, 5, 5, 1, 2], [1, 0, 0, 0, 1])


def test_metrics_count_a_rejection_as_wrong():
    probabilities = np.array([[0.95, 0.05], [0.95, 0.05], [0.35, 0.65], [np.nan, np.nan]])
    assert compute_metrics(probabilities, np.array([0, 1, 1, 0])) == pytest.approx(
        {
            "reviews": 4,
            "rejected": 1,
            "accuracy": 0.5,
            "balanced_accuracy": 0.5,
            "macro_f1": (2 / 4 + 2 / 3) / 2,
            "log_loss": -np.log([0.95, 0.05, 0.65]).mean(),
            "calibration_error": (2 * 0.45 + 0.35) / 3,
        }
    )


@pytest.mark.parametrize(
    ("only_correct_counts", "expected"), [((0, 0), 1), ((0, 6), 2 / 64), ((8, 2), 112 / 1024), ((5, 5), 1)]
)
def test_mcnemar_is_the_exact_binomial_test(only_correct_counts, expected):
    assert compute_mcnemar_p_value(*only_correct_counts) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(6))
def test_dominant_group_stays_in_the_training_set(seed):
    rows = np.arange(1000)
    _, held_out = split_corpus(build_corpus(rows[:, None] + 1, rows % 2), 0.1, seed, np.maximum(rows, 850))
    assert 70 <= len(held_out) <= 110  # about 10%, subject to the group sizes


def test_outlier_rating_is_reported_and_symmetric_scale_is_accepted(tmp_path):
    with pytest.raises(InputError, match="out of 5, but one is 99"):
        read_csv_examples(tmp_path, ["text", "stars"], [("words", stars) for stars in [1, 2, 4, 5] * 30 + [99]])
    assert get_row_labels(read_csv_examples(tmp_path, ["text", "score"], [("words", n) for n in (-1, 0, 1)])) == [
        "negative",
        "positive",
    ]


def test_excerpts_cover_the_long_texts_in_order():
    corpus = Corpus.from_lengths(np.arange(17, dtype=np.int32), np.array([6, 3, 8]), np.eye(3))
    excerpts = corpus.split_into_excerpts(3)
    assert (excerpts.lengths.tolist(), excerpts.label_indices.tolist()) == ([3, 3, 4, 4], [0, 0, 2, 2])
    assert excerpts.pack_token_ids()[0].tolist() == [*range(6), *range(9, 17)]


def test_ratings_are_parsed_from_common_text_formats(tmp_path):
    cells = ["4,5", "1/5", "2.0 out of 5 stars", "1 star", " 5", "n/a", "1,000"]
    ratings = read_csv_examples(tmp_path, ["text", "stars"], [("words", stars) for stars in cells]).ratings
    np.testing.assert_array_equal(ratings, [4.5, 1, 2, 1, 5, np.nan, np.nan])
