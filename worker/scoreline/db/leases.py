"""The duration of leases, and their renewal in the background."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# Long enough to miss three renewals, and short enough that a dead machine's batches are reclaimed within 30 s.
# Other modules compile it into their SQL statements, so a test must override it before they are imported.
LEASE_SECONDS = 20.0
_RENEWALS_PER_LEASE = 4
# A renewal that takes longer is blocked by an outage, and the lease then expires without a release.
_RENEWAL_WAIT_SECONDS = 2.0

# One thread renews all of a process's leases. Most end before their first renewal, so a thread each would be wasteful.
_renewal_callbacks: dict[object, Callable[[], object]] = {}
_renewal_thread: threading.Thread | None = None


@contextmanager
def auto_renew_lease(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback`, which renews a lease, periodically from a background thread while the block runs."""
    global _renewal_thread
    if _renewal_thread is None or not _renewal_thread.is_alive():  # threads do not survive a fork
        _renewal_thread = threading.Thread(target=_run_renewal_loop, name="leases", daemon=True)
        _renewal_thread.start()
    renewal_lock = threading.Lock()

    def renew_if_active() -> None:
        with renewal_lock:
            if token in _renewal_callbacks:
                callback()

    _renewal_callbacks[token := object()] = renew_if_active
    try:
        yield
    finally:
        _renewal_callbacks.pop(token, None)
        # A renewal in flight would otherwise overwrite the release that follows the block.
        if renewal_lock.acquire(timeout=_RENEWAL_WAIT_SECONDS):
            renewal_lock.release()


def _run_renewal_loop() -> None:
    while True:
        time.sleep(LEASE_SECONDS / _RENEWALS_PER_LEASE)
        for token in list(_renewal_callbacks):
            # Either the block has just exited, or the lease owner's next write raises the same error.
            with suppress(Exception):
                _renewal_callbacks[token]()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renewal_callbacks.clear)  # the parent's leases must expire when it dies
