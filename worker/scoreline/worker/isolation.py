"""Score a failed batch in small groups in a disposable process, to identify the reviews that cause the failure.

Only failures in that process count against a review, so a killed worker or an outage never causes a rejection.
"""

import queue
import subprocess
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np

from scoreline.errors import DeviceError, ModelError, ScorelineError
from scoreline.scoring.model import Model
from scoreline.scoring.model_directory import ModelDirectory
from scoreline.scoring.scores import Scores
from scoreline.worker import timeouts
from scoreline.worker.ipc import ChildProcess, ParentConnection
from scoreline.worker.watchdog import compute_scoring_timeout, exit_on_timeout
from scoreline_schema.review import Reason, Rejection, Reviews

# A review is rejected after this many consecutive failures, if the model's samples score before and after each one.
_MAX_FAILURE_COUNT = 3
# A failed group is split into single reviews, not bisected, because each failure can cost a timeout and a new process.
_GROUP_SIZE = 100
# The child's own watchdog fires this much later than the parent's timeout. It matters only if the parent has died.
_WATCHDOG_MARGIN_SECONDS = 5


@dataclass(frozen=True)
class _Request:
    reviews: Reviews | None  # if None, check the model's samples
    timeout: float


@dataclass(frozen=True)
class _Failure:
    description: str


# None means that the model's samples scored correctly.
type _Response = Scores | _Failure | None


def score_in_isolation(model_directory: ModelDirectory, device: str, thread_count: int, reviews: Reviews) -> Scores:
    """Raise `ModelError` if the model also fails on its own samples, and `DeviceError` if the device fails."""
    scores = Scores.create_empty(len(reviews), len(model_directory.manifest.labels))
    scores.probabilities[:] = np.nan
    with closing(_IsolatedScorer(model_directory, device, thread_count)) as scorer:
        scorer.verify_model()
        ranges = [(start, min(start + _GROUP_SIZE, len(reviews))) for start in range(0, len(reviews), _GROUP_SIZE)]
        failure_counts = Counter[int]()  # by review index
        while ranges:
            start, stop = ranges.pop()
            result = scorer.score_group(reviews.slice(start, stop))
            if isinstance(result, Scores):
                scores.assign_rows(start, result)
                continue
            scorer.verify_model()
            if stop - start == 1:
                failure_counts[start] += 1
            if failure_counts[start] < _MAX_FAILURE_COUNT:
                ranges += [(index, index + 1) for index in range(start, stop)]
            else:
                detail = f"Isolated scoring failed {_MAX_FAILURE_COUNT} consecutive times: {result.description}"
                scores.rejections[start] = Rejection(Reason.CRASHED, detail)
    return scores


class _IsolatedScorer:
    """Sends requests to a child process, which it replaces after a crash or a timeout."""

    def __init__(self, model_directory: ModelDirectory, device: str, thread_count: int) -> None:
        self._model_directory = model_directory
        self._device = device
        self._thread_count = thread_count
        self._child: ChildProcess | None = None

    def score_group(self, reviews: Reviews) -> Scores | _Failure:
        response = self._send_request(_Request(reviews, compute_scoring_timeout(self._model_directory, reviews)))
        assert response is not None
        return response

    def verify_model(self) -> None:
        """Raise `ModelError` unless the model scores its own samples correctly."""
        for _ in range(_MAX_FAILURE_COUNT):
            response = self._send_request(_Request(None, timeouts.MODEL_LOAD_SECONDS))
            if not isinstance(response, _Failure):
                return
            failure = response
            self.close()
        raise ModelError(f"The model failed on its own samples: {failure.description}")

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None

    def _start_child(self) -> ChildProcess:
        # A new queue for each child, so that a late response from a killed one is never read.
        responses = self._responses = queue.SimpleQueue[_Response | DeviceError | EOFError]()
        child = self._child = ChildProcess(__name__, responses.put, on_disconnect=lambda: responses.put(EOFError()))
        child.send_message((self._model_directory, self._device, self._thread_count))
        return child

    def _send_request(self, request: _Request) -> _Response:
        child = self._child or self._start_child()
        child.send_message(request)
        try:
            response = self._responses.get(timeout=request.timeout)
        except queue.Empty:
            self.close()
            return _Failure(f"timed out after {request.timeout:.0f} s")
        if isinstance(response, EOFError):
            with suppress(subprocess.TimeoutExpired):
                child.popen.wait(1)  # its pipe closes before it exits, and a kill would replace its exit code
            self.close()
            return _Failure(f"exit code {child.popen.returncode}")
        if isinstance(response, DeviceError):  # not caused by any review
            raise response
        return response


def main() -> None:
    """Run the isolated process. The first message holds the model's arguments, and the rest are requests."""
    parent = ParentConnection()
    messages = parent.receive_messages()
    if (model_arguments := next(messages, None)) is None:
        return
    model_directory, device, thread_count = model_arguments
    model = None
    for request in messages:
        response: _Response | DeviceError = None
        try:
            with exit_on_timeout(request.timeout + _WATCHDOG_MARGIN_SECONDS):
                model = model or Model(model_directory, device, thread_count, verify_samples=False)
                if request.reviews is None:
                    model.check_samples()
                else:
                    response = model.score_reviews(request.reviews)
        except DeviceError as error:
            response = error
        except ScorelineError as error:
            response = _Failure(f"{type(error).__name__}: {error}")
        except Exception as error:  # send only the type, because the message could contain review text
            response = _Failure(type(error).__name__)
        parent.send_message(response)
