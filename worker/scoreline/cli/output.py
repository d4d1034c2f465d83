"""Terminal output: progress bars, job summaries, tables and JSON."""

import dataclasses
import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from scoreline.db.jobs import Status
    from scoreline.job import Job

log = logging.getLogger(__name__)

# Seconds between updates of the progress bar, and between the log lines that replace it if stderr is not a terminal.
_BAR_INTERVAL, _LOG_INTERVAL = 0.2, 10.0


class ProgressReporter:
    """Reports how many of a job's reviews are no longer pending or, if `is_submitting`, have been accepted.

    `get_input_fraction` returns the fraction of the input read so far, or None if unknown, to estimate the total.
    """

    def __init__(self, get_input_fraction: Callable[[], float | None], *, is_submitting: bool = False) -> None:
        self._get_input_fraction, self._is_submitting = get_input_fraction, is_submitting
        self._interval = _BAR_INTERVAL if sys.stderr.isatty() else _LOG_INTERVAL
        self._next_update_at = time.monotonic() + self._interval
        self._bar: Any = None

    def report_progress(self, get_status: Callable[[], Status]) -> None:
        if time.monotonic() < self._next_update_at:
            return
        self._next_update_at = time.monotonic() + self._interval
        status = get_status()
        completed_count = status.submitted - (0 if self._is_submitting else status.pending)
        input_fraction = self._get_input_fraction() if status.state == "receiving" else 1
        total = round(status.submitted / input_fraction) if input_fraction else None
        title = f"Job {status.id}: {'submitting' if self._is_submitting else 'scoring'}"
        if not sys.stderr.isatty():
            log.info("%s, %s%s reviews", title, f"{completed_count:,}", f" of about {total:,}" if total else "")
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=title, initial=completed_count, unit=" reviews", unit_scale=True, leave=False, miniters=0
            )
        self._bar.total = total
        self._bar.update(completed_count - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def format_job_summary(job: Job, status: Status) -> str:
    parts = [f"{status.scored:,} scored"]
    if status.rejected:
        by_reason = ", ".join(f"{count:,} {reason}" for reason, count in job.reasons().items())
        parts.append(f"{status.rejected:,} rejected ({by_reason})")
    parts += [f"{count:,} {name}" for name in ("pending", "cancelled", "forgotten") if (count := getattr(status, name))]
    job_type = "Shadow job" if status.shadow else "Job"
    return f"{job_type} {status.id} is {status.state}: {status.submitted:,} submitted, {', '.join(parts)}."


def print_json(value: object) -> None:
    click.echo(json.dumps(value, default=datetime.isoformat))


def get_status_fields(job: Job, status: Status) -> dict[str, object]:
    return {**dataclasses.asdict(status), "reasons": job.reasons()}


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[_format_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths, strict=False)).rstrip())


def truncate_text(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:79]}…"


def _format_cell(value: object) -> str:
    """Format a table cell, escaping control characters so that user text cannot inject terminal escape sequences."""
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S} UTC"
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)[1:-1]
