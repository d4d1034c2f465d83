"""Checks the database against an in-memory model, under random interleavings of the operations on a review."""

import itertools
from collections import Counter

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from scoreline.db import batches, commit, jobs
from scoreline.db.erasure import ErasureFilter, erase_matching_reviews
from scoreline.db.submissions import JobOptions, open_job_writer
from scoreline.registry.resolver import resolve_model
from scoreline.scoring.scores import Scores
from scoreline.validation import validate_reviews
from scoreline_schema.review import Reason, Rejection

LABELS = ["negative", "positive"]
IDS = st.sampled_from("abcd")
REVIEWS = st.lists(st.fixed_dictionaries({"id": IDS, "version": st.none() | st.integers(0, 2)}), max_size=4)
CHOICE_INDICES = st.integers(0, 99)
REASON_BY_OUTCOME = {"scored": None, "unreadable": Reason.UNREADABLE, "crashed": Reason.CRASHED}


class DatabaseMachine(RuleBasedStateMachine):
    def __init__(self, cluster):
        super().__init__()
        self.cluster, self.database = cluster, cluster.database
        for table in "outcomes", "batches", "submissions":
            cluster.fetch_rows(f"DELETE FROM scoreline_{table}")
        self.model = resolve_model(self.database, None)
        self.sequence_numbers = itertools.count()
        self.reviews = {}  # (job id, position) to the review's id, version rank and state
        self.uploads, self.open_job_ids, self.cancelled_job_ids = [], set(), set()
        self.claims, self.current_tokens = [], {}  # all claims so far, and each batch's current lease token

    def list_job_reviews(self, job_id):
        return [review for (job, _), review in self.reviews.items() if job == job_id]

    def revoke_leases(self, condition):
        for claim in self.claims:
            if self.current_tokens.get(claim.id) == claim.lease_token and condition(claim):
                del self.current_tokens[claim.id]

    @rule(reviews=REVIEWS, last=st.booleans(), choice_index=CHOICE_INDICES)
    def append_reviews(self, reviews, last, choice_index):
        open_uploads = [upload for upload in self.uploads if upload.job_id in self.open_job_ids]
        if not open_uploads or choice_index % 3 == 0:
            open_uploads = [open_job_writer(self.database, JobOptions(source="shop"), self.model.id)[0]]
            self.uploads += open_uploads
        upload = open_uploads[choice_index % len(open_uploads)]
        start = len(self.list_job_reviews(upload.job_id))
        validated = validate_reviews([{"text": "text", **review} for review in reviews])
        assert upload.append_batch(start, validated, is_last=last)
        assert not reviews or not upload.append_batch(start, validated, is_last=last)
        (self.open_job_ids.discard if last else self.open_job_ids.add)(upload.job_id)
        for position, review in enumerate(reviews, start + 1):
            rank = -1 if review["version"] is None else review["version"], next(self.sequence_numbers)
            self.reviews[upload.job_id, position] = {"id": review["id"], "rank": rank, "state": "pending"}

    @rule(oldest=st.booleans(), expire_all=st.booleans())
    def claim_next_batch(self, oldest, expire_all):
        if expire_all:
            self.cluster.fetch_rows("UPDATE scoreline_batches SET leased_until = '2000-01-01 00:00:00'")
        if claim := batches.claim_batch(self.database, "worker", ignore_priority=oldest):
            assert {self.reviews[claim.job_id, position]["state"] for position in claim.positions.tolist()} == {
                "pending"
            }
            self.claims.append(claim)
            self.current_tokens[claim.id] = claim.lease_token
        elif expire_all:
            assert all(review["state"] != "pending" for review in self.reviews.values())

    @precondition(lambda self: self.claims)
    @rule(
        choice_index=CHOICE_INDICES, outcomes=st.lists(st.sampled_from(list(REASON_BY_OUTCOME)), min_size=4, max_size=4)
    )
    def commit_claim(self, choice_index, outcomes):
        claim = self.claims[-1 - choice_index % min(3, len(self.claims))]
        outcomes = outcomes[: len(claim.positions)]
        rejections = {
            index: Rejection(REASON_BY_OUTCOME[outcome], "detail")
            for index, outcome in enumerate(outcomes)
            if REASON_BY_OUTCOME[outcome]
        }
        probabilities = np.array(
            [[np.nan] * 2 if REASON_BY_OUTCOME[outcome] else [0.25, 0.75] for outcome in outcomes], np.float32
        )
        committed = commit.commit_batch(
            self.database, claim, LABELS, Scores(probabilities, np.zeros(len(outcomes), bool), rejections)
        )
        assert committed == (self.current_tokens.get(claim.id) == claim.lease_token)
        if committed:
            del self.current_tokens[claim.id]
            for position, outcome in zip(claim.positions.tolist(), outcomes, strict=True):
                self.reviews[claim.job_id, position]["state"] = outcome

    @precondition(lambda self: self.claims)
    @rule()
    def kill_worker(self):
        batches.expire_owner_leases(self.database, "worker")
        self.current_tokens.clear()

    @precondition(lambda self: self.uploads)
    @rule(choice_index=CHOICE_INDICES)
    def cancel_one_job(self, choice_index):
        job_id = self.uploads[choice_index % len(self.uploads)].job_id
        pending = [review for review in self.list_job_reviews(job_id) if review["state"] == "pending"]
        assert jobs.cancel_job(self.database, job_id) == len(pending)
        if pending or job_id in self.open_job_ids:
            self.cancelled_job_ids.add(job_id)
        self.open_job_ids.discard(job_id)
        self.revoke_leases(lambda claim: claim.job_id == job_id)
        for review in pending:
            review["state"] = "cancelled"

    @precondition(lambda self: self.uploads)
    @rule(choice_index=CHOICE_INDICES)
    def retry_one_job(self, choice_index):
        job_id = self.uploads[choice_index % len(self.uploads)].job_id
        retryable = [review for review in self.list_job_reviews(job_id) if review["state"] in ("cancelled", "crashed")]
        assert jobs.retry_job(self.database, job_id) == len(retryable)
        for review in retryable:
            review["state"] = "pending"
            self.cancelled_job_ids.discard(job_id)

    @precondition(lambda self: self.claims)
    @rule(review_id=IDS)
    def forget_review(self, review_id):
        erased = [
            review for review in self.reviews.values() if review["id"] == review_id and review["state"] != "forgotten"
        ]
        assert erase_matching_reviews(self.database, ErasureFilter.from_arguments([review_id], None, {})) == len(erased)
        self.revoke_leases(lambda claim: review_id.encode() in claim.reviews.ids.tolist())
        for review in erased:
            review["state"] = "forgotten"

    @invariant()
    def check_job_counts(self):
        for status in jobs.list_newest_jobs(self.database, 100):
            counts_by_state = Counter(review["state"] for review in self.list_job_reviews(status.id))
            counts = status.scored, status.rejected, status.pending, status.cancelled, status.forgotten
            rejected = counts_by_state["unreadable"] + counts_by_state["crashed"]
            assert counts == (
                counts_by_state["scored"],
                rejected,
                counts_by_state["pending"],
                counts_by_state["cancelled"],
                counts_by_state["forgotten"],
            )
            assert status.submitted == sum(counts)
            state = "receiving" if status.id in self.open_job_ids else "running" if status.pending else "done"
            assert status.state == ("cancelled" if status.id in self.cancelled_job_ids else state)

    @invariant()
    def check_outcome_rows(self):
        with_outcome = {key: review for key, review in self.reviews.items() if review["state"] in REASON_BY_OUTCOME}
        rows = self.cluster.fetch_rows(
            "SELECT job_id, position, review_id, coalesce(reason, 'scored') FROM scoreline_results"
        )
        assert sorted(rows) == sorted((*key, review["id"], review["state"]) for key, review in with_outcome.items())
        latest_keys = {
            with_outcome[key]["id"]: key for key in sorted(with_outcome, key=lambda key: with_outcome[key]["rank"])
        }
        latest = self.cluster.fetch_rows("SELECT job_id, position FROM scoreline_latest")
        assert sorted(latest) == sorted(key for key in latest_keys.values() if with_outcome[key]["state"] == "scored")


def test_database_matches_the_in_memory_model(local, monkeypatch):
    monkeypatch.setattr(commit, "SEGMENT_ROWS", 1)
    run_state_machine_as_test(
        lambda: DatabaseMachine(local), settings=settings(max_examples=30, stateful_step_count=40)
    )
