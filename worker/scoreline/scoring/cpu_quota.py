"""Count the cores available to this process. `os.cpu_count` ignores a container's CPU quota."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def count_usable_cores(root: Path = Path("/")) -> int:
    """Return the minimum of the affinity mask's size and the quotas of this process's cgroups, rounded up."""
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [quota for cgroup in _iterate_cgroups(root) if (quota := _read_quota(cgroup))]
    return math.ceil(min([affinity_count, *quotas]))


def _iterate_cgroups(root: Path) -> Iterator[Path]:
    """Yield this process's cgroups and their ancestors. In a container, only the root may exist."""
    for line in _read_text_or_empty(root / "proc/self/cgroup").splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            cgroup_path = PurePosixPath(name.lstrip("/"))
            for mount in {controllers, "cpu"} if controllers else {""}:
                yield from (root / "sys/fs/cgroup" / mount / cgroup for cgroup in (cgroup_path, *cgroup_path.parents))


def _read_quota(cgroup: Path) -> float | None:
    """Return the quota in cores, or None if unlimited ("max" in cgroup v2, -1 in v1)."""
    fields = (
        _read_text_or_empty(cgroup / "cpu.max")
        or f"{_read_text_or_empty(cgroup / 'cpu.cfs_quota_us')} {_read_text_or_empty(cgroup / 'cpu.cfs_period_us')}"
    )
    try:
        quota, period = map(int, fields.split())
    except ValueError:
        return None
    return quota / period if quota > 0 and period > 0 else None


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
