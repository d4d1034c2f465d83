"""Lease owner ids, from which another process on the same host can detect that the owner has died."""

import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path


def build_lease_owner_id(pid: int, token: str) -> str:
    """Return "HOST/PID/TOKEN". `token` distinguishes owners that have the same `pid`."""
    return f"{_get_host_id()}/{pid}/{token}"


def is_owner_dead(lease_owner: str) -> bool:
    """Return whether `lease_owner` was a process on this host that has exited.

    A false positive is safe, since only the latest owner of a lease can commit.
    """
    host_id, _, rest = lease_owner.partition("/")
    if host_id == _get_host_id() and os.name == "posix":
        with suppress(PermissionError):
            try:
                os.kill(int(rest.partition("/")[0]), 0)
            except ProcessLookupError:
                return True
    return False


@cache
def _get_host_id() -> str:
    """Identify this pid namespace. The hostname is not enough, since containers may share one."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}:{namespace.stat().st_ino if namespace.exists() else ''}"
