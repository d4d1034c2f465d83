"""Discovery of the Redis lists that hold a Celery queue.

kombu names them `{global_keyprefix}{queue}` and `{global_keyprefix}{queue}{sep}{priority_step}`. All three settings are
the producer's own, so candidates are found by name and confirmed by the messages in them.
"""

import itertools
import random
import re
from contextlib import suppress

import redis

from scoreline.broker.celery_protocol import is_addressed_to

_DEFAULT_SEPARATOR, _DEFAULT_STEPS = b"\x06\x16", (3, 6, 9)
# SCAN visits 1,000 keys in under a millisecond, so a partial scan costs Redis a few milliseconds at most.
_SCAN_COUNT, _PARTIAL_SCAN_CALLS = 1_000, 10


class CeleryLists:
    """The keys of the lists that hold calls of `task` on `queue`."""

    def __init__(self, queue: str, task: str) -> None:
        self._queue, self._task = queue, task
        name = queue.encode()
        self._key_pattern = re.compile(rb"(?P<stem>.*%b.*?)(?P<step>\d{1,9})|.*%b" % (name, name), re.DOTALL)
        # The confirmed lists, highest priority first. kombu's defaults need no confirmation.
        self.keys = [name, *(b"%b%b%d" % (name, _DEFAULT_SEPARATOR, step) for step in _DEFAULT_STEPS)]
        # Keys without their step. These are probed directly, because scanning a large database takes many calls.
        self._stems = {name + _DEFAULT_SEPARATOR, name + b":"}
        self._cursor = 0

    def discover_lists(self, client: redis.Redis, *, full_scan: bool = False) -> None:
        """Add new lists to `keys`. Without `full_scan`, continue the previous call's scan for a bounded time."""
        candidates = {b"%b%d" % (stem, step) for stem in self._stems for step in range(1, 10)}
        candidates |= self._scan_keys(client, full_scan=full_scan)
        matches = [match for key in candidates.difference(self.keys) if (match := self._key_pattern.fullmatch(key))]
        pipeline = client.pipeline(transaction=False)
        for match in matches:
            # Both ends, so that one malformed message does not hide the list.
            pipeline.execute_command("LINDEX", match[0], -1)
            pipeline.execute_command("LINDEX", match[0], 0)
        replies = pipeline.execute(raise_on_error=False)  # a key may have another type, or be denied by the ACL
        for match, *messages in zip(matches, replies[::2], replies[1::2], strict=True):
            if any(
                isinstance(message, bytes) and is_addressed_to(message, self._queue, self._task) for message in messages
            ):
                self.keys.append(match[0])
                if match["stem"]:
                    self._stems.add(match["stem"])
        # Ties are shuffled so that one producer's backlog cannot starve another's list.
        self.keys.sort(key=lambda key: (self._parse_step(key), random.random()))

    def _scan_keys(self, client: redis.Redis, *, full_scan: bool) -> set[bytes]:
        keys: set[bytes] = set()
        if full_scan:
            self._cursor = 0
        with suppress(redis.ResponseError):  # an ACL may deny SCAN, which `scoreline doctor` reports
            for _ in itertools.count() if full_scan else range(_PARTIAL_SCAN_CALLS):
                self._cursor, page = client.execute_command(
                    "SCAN", self._cursor, "MATCH", f"*{self._queue}*", "COUNT", _SCAN_COUNT, "TYPE", "list"
                )
                keys.update(page)
                if not self._cursor:
                    break
        return keys

    def _parse_step(self, key: bytes) -> int:
        match = self._key_pattern.fullmatch(key)
        return int(match["step"] or 0) if match else 0
