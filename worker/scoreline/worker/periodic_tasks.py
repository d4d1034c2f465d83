"""Repeat a worker's background tasks through server outages."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

from scoreline.errors import ScorelineError, WrongServerError

log = logging.getLogger(__name__)

# Also the longest delay that a lost wake-up message causes, because the heartbeat task replaces it.
_INTERVAL_SECONDS = 0.5


def start_periodic_tasks(
    tasks: Iterable[Callable[[], None]],
    should_run: Callable[[], bool],
    on_fatal_error: Callable[[ScorelineError], None],
) -> None:
    """Give each task its own daemon thread, so that an unresponsive server blocks neither other tasks nor shutdown."""
    for task in tasks:
        threading.Thread(target=_repeat_task, args=(task, should_run, on_fatal_error), daemon=True).start()


def _repeat_task(
    task: Callable[[], None], should_run: Callable[[], bool], on_fatal_error: Callable[[ScorelineError], None]
) -> None:
    """Run `task` every 0.5 s, logging consecutive identical exceptions once."""
    last_error_message = None
    while should_run():
        try:
            task()
            last_error_message = None
        except WrongServerError as error:
            on_fatal_error(error)
        except Exception as error:
            if str(error) != last_error_message:
                log.warning("%s Retrying.", error, exc_info=not isinstance(error, ScorelineError))
            last_error_message = str(error)
        time.sleep(_INTERVAL_SECONDS)
