"""Split a corpus into training and validation sets.

A random split overestimates accuracy: reviews of one film or product share names and a label, which leak across it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scoreline_training.data.corpus import Corpus

_MAX_VALIDATION_ROWS = 10_000
# A word with more occurrences than this, or in more documents, is too common to identify a subject.
_MAX_SUBJECT_WORD_COUNT, _MAX_SUBJECT_DOCUMENT_FREQUENCY = 600, 100
_SMOOTHING_ITERATIONS = 8


class Split(NamedTuple):
    """Row indices. `held_out` contains no duplicate texts, and no text that also occurs in `training`."""

    training: NDArray[np.int64]
    held_out: NDArray[np.int64]


def split_corpus(
    corpus: Corpus,
    validation_fraction: float,
    seed: int,
    groups: NDArray[np.int64] | None = None,
    *,
    by_subject: bool = True,
) -> Split:
    """Hold out `validation_fraction` of each label's reviews, without splitting any of `groups`.

    If `groups` is None and `by_subject` is set, reviews that share rare words tend to stay in the same set.
    """
    rng, label_indices = np.random.default_rng(seed), corpus.label_indices
    validation_fraction = min(validation_fraction, _MAX_VALIDATION_ROWS / len(corpus))
    text_hashes = _hash_texts(corpus, rng)
    if groups is None:
        sort_keys = text_hashes / 2**64 - 0.5  # duplicates always have equal keys
        is_held_out = _select_lowest_keys(
            _smooth_keys_by_subject(corpus, sort_keys) if by_subject else sort_keys, label_indices, validation_fraction
        )
    else:
        _, group_indices = np.unique(groups, return_inverse=True)
        labels_by_frequency = np.argsort(np.bincount(label_indices))
        # Stratify each group by its rarest label, so that every label is in both sets where possible.
        group_strata = np.full(group_indices.max() + 1, len(labels_by_frequency))
        np.minimum.at(group_strata, group_indices, np.argsort(labels_by_frequency)[label_indices])
        is_held_out = _select_lowest_keys(
            rng.random(len(group_strata))[group_indices], group_strata[group_indices], validation_fraction
        )
    unseen_rows = np.flatnonzero(is_held_out & ~np.isin(text_hashes, text_hashes[~is_held_out]))
    return Split(
        np.flatnonzero(~is_held_out), np.sort(unseen_rows[np.unique(text_hashes[unseen_rows], return_index=True)[1]])
    )


def _select_lowest_keys(
    sort_keys: NDArray[np.floating], strata: NDArray[np.int64], fraction: float
) -> NDArray[np.bool_]:
    """Return a mask of the rows with the lowest `sort_keys`, covering about `fraction` of each stratum."""
    is_selected = np.zeros(len(strata), np.bool_)
    for stratum in np.unique(strata):
        in_stratum = strata == stratum
        _, group_indices, group_sizes = np.unique(sort_keys[in_stratum], return_inverse=True, return_counts=True)
        target_count = fraction * in_stratum.sum()
        # Rows with equal keys stay together. Skip a group that exceeds the target, and leave at least one for training.
        is_eligible = group_sizes <= max(target_count, group_sizes.min())
        is_group_selected = is_eligible & ((group_sizes * is_eligible).cumsum() - group_sizes < target_count)
        is_group_selected[-1] &= not is_group_selected.all()
        is_selected[in_stratum] = is_group_selected[group_indices]
    return is_selected


def _hash_texts(corpus: Corpus, rng: np.random.Generator) -> NDArray[np.uint64]:
    """Hash each text's token bigrams. Texts that differ only in case, spacing or markup have equal hashes."""
    hash_by_token_id = rng.integers(2**64, size=int(corpus.ids.max(initial=0)) + 1, dtype=np.uint64)
    text_hashes = np.empty(len(corpus), np.uint64)
    for rows in corpus.iterate_chunks():
        ids, offsets = corpus[rows].pack_token_ids()
        token_hashes = hash_by_token_id[ids]
        previous_hashes = np.roll(token_hashes, 1) >> np.uint64(1)
        previous_hashes[offsets[:-1]] = 0
        text_hashes[rows] = np.add.reduceat(token_hashes * (previous_hashes | np.uint64(1)), offsets[:-1])
    return text_hashes


def _smooth_keys_by_subject(corpus: Corpus, sort_keys: NDArray[np.floating]) -> NDArray[np.floating]:
    """Smooth random `sort_keys` over the review-word graph, so that reviews that share rare words get similar keys."""
    review_count, word_count = len(corpus), int(corpus.ids.max(initial=0)) + 1
    is_rare, edge_chunks = corpus.count_tokens(word_count) <= _MAX_SUBJECT_WORD_COUNT, []
    for rows in corpus.iterate_chunks():
        ids, offsets = corpus[rows].pack_token_ids()
        rare_positions = np.flatnonzero(is_rare[ids])
        review_indices = rows.start + offsets.searchsorted(rare_positions, side="right") - 1
        pairs, pair_counts = np.unique(review_indices * word_count + ids[rare_positions], return_counts=True)
        edge_chunks.append(np.stack([*np.divmod(pairs, word_count), pair_counts]).astype(np.int32))
    edge_reviews, edge_words, edge_counts = np.concatenate(edge_chunks, axis=1)
    document_frequencies = np.bincount(edge_words, minlength=word_count)
    mean_repeats = np.bincount(edge_words, edge_counts, word_count) / document_frequencies.clip(1) - 1
    word_weights = np.where(
        (document_frequencies > 1) & (document_frequencies <= _MAX_SUBJECT_DOCUMENT_FREQUENCY),
        mean_repeats**2 / document_frequencies.clip(1),
        0,
    )
    is_active_edge = word_weights[edge_words] > 0
    edge_reviews, edge_words = edge_reviews[is_active_edge], edge_words[is_active_edge]
    edge_weights = np.sqrt(edge_counts[is_active_edge])

    def propagate_values(values: NDArray[np.floating]) -> NDArray[np.floating]:
        word_values = word_weights * np.bincount(edge_words, edge_weights * values[edge_reviews], word_count)
        return np.bincount(edge_reviews, edge_weights * word_values[edge_words], review_count).astype(np.float64)

    degrees = propagate_values(np.ones(review_count))
    is_isolated = degrees == 0
    for _ in range(_SMOOTHING_ITERATIONS):
        sort_keys = np.where(is_isolated, sort_keys, propagate_values(sort_keys) / np.where(is_isolated, 1, degrees))
    # Smoothing concentrates the keys of connected reviews near the mean. Ranking makes both subsets uniform again.
    for subset in is_isolated, ~is_isolated:
        sort_keys[subset] = np.sort(sort_keys[subset]).searchsorted(sort_keys[subset]) / max(subset.sum(), 1)
    return sort_keys
