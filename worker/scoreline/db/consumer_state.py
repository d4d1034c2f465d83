"""Exclusive leases on inputs (a stream, queue, query or file), and the fingerprints of their consumed records."""

import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from scoreline.db.database import Database
from scoreline.db.lease_owner import build_lease_owner_id, is_owner_dead
from scoreline.db.leases import LEASE_SECONDS, auto_renew_lease
from scoreline.db.prepared import PreparedStatement
from scoreline.errors import ScorelineError
from scoreline_schema.sql_time import Now
from scoreline_schema.tables import consumed_fingerprints, consumer_leases

Fingerprints = NDArray[np.uint64]

_RENEW_LEASE = (
    consumer_leases.update()
    .filter_by(name=sa.bindparam("consumer"), holder=sa.bindparam("lease_owner"))
    .values(leased_until=Now(LEASE_SECONDS))
)
_SELECT_LEASE_OWNER = PreparedStatement(
    sa.select(consumer_leases.c.holder)
    .filter_by(name=sa.bindparam("consumer"))
    .where(consumer_leases.c.leased_until >= Now())
)
_INSERT_FINGERPRINTS = consumed_fingerprints.insert()
_SELECT_FINGERPRINTS = sa.select(consumed_fingerprints.c.id, consumed_fingerprints.c.fingerprints).where(
    consumed_fingerprints.c.reader == sa.bindparam("consumer"),
    consumed_fingerprints.c.high >= sa.bindparam("low"),
    consumed_fingerprints.c.low <= sa.bindparam("high"),
)


class ConsumerLease:
    """The lease on the input `name`, which one process at a time may consume."""

    def __init__(self, database: Database, name: str) -> None:
        self._database, self._name = database, name
        self._lease_owner = build_lease_owner_id(os.getpid(), secrets.token_hex(4))

    def acquire_lease(self) -> bool:
        """Acquire or renew the lease. Return False if another live process holds it."""
        lease_values = {"holder": self._lease_owner, "leased_until": Now(LEASE_SECONDS)}
        with self._database.open_connection() as connection:
            [(lease_owner,)] = _SELECT_LEASE_OWNER(connection, consumer=self._name) or [(self._lease_owner,)]
            if lease_owner != self._lease_owner and not is_owner_dead(lease_owner):
                # Checked first: workers poll twice a second, and even a no-op upsert locks the row and writes WAL.
                return False
            is_available = sa.or_(consumer_leases.c.holder == lease_owner, consumer_leases.c.leased_until < Now())
            upsert = self._database.insert(consumer_leases).values(name=self._name, **lease_values)
            upsert = upsert.on_conflict_do_update(index_elements=["name"], set_=lease_values, where=is_available)
            return connection.scalar(upsert.returning(consumer_leases.c.name)) is not None

    def release_lease(self) -> None:
        # On failure, the lease expires.
        with suppress(ScorelineError), self._database.open_connection() as connection:
            connection.execute(consumer_leases.delete().filter_by(name=self._name, holder=self._lease_owner))

    def keep_lease_alive(self) -> AbstractContextManager[None]:
        """Renew the lease in the background while the block runs."""
        return auto_renew_lease(self._renew_lease)

    @contextmanager
    def hold_lease(self) -> Iterator[bool]:
        """Acquire the lease and hold it while the block runs. Yields whether it was acquired."""
        if not self.acquire_lease():
            yield False
            return
        try:
            with self.keep_lease_alive():
                yield True
        finally:
            self.release_lease()

    def mark_consumed(self, connection: sa.Connection, fingerprints: Fingerprints, low: int = 0, high: int = 0) -> None:
        """Record `fingerprints` as consumed, in the transaction that accepts their reviews.

        Raises `LostLeaseError` if another process holds the lease.
        """
        if not connection.execute(_RENEW_LEASE, {"consumer": self._name, "lease_owner": self._lease_owner}).rowcount:
            raise LostLeaseError(f"Another process has taken over the consumer lease on {self._name}.")
        packed = fingerprints.astype("<u8").tobytes()
        connection.execute(
            _INSERT_FINGERPRINTS, {"reader": self._name, "low": low, "high": high, "fingerprints": packed}
        )

    def get_fingerprints(self, low: int = 0, high: int = 0) -> Fingerprints:
        """Return the consumed fingerprints whose range overlaps [`low`, `high`], oldest first."""
        with self._database.open_connection() as connection:
            rows = sorted(connection.execute(_SELECT_FINGERPRINTS, {"consumer": self._name, "low": low, "high": high}))
            return np.frombuffer(b"".join(packed for _, packed in rows), "<u8")

    def replace_fingerprints(self, fingerprints: Fingerprints) -> None:
        """Replace all stored fingerprints with `fingerprints`."""
        with self._database.begin_transaction() as connection:
            connection.execute(consumed_fingerprints.delete().filter_by(reader=self._name))
            for part in np.array_split(fingerprints, 1 + len(fingerprints) // 100_000):
                self.mark_consumed(connection, part)

    def expire_fingerprints(self, max_age_seconds: float) -> None:
        """Delete the fingerprints that are older than `max_age_seconds`."""
        with self._database.open_connection() as connection:
            connection.execute(
                consumed_fingerprints.delete()
                .filter_by(reader=self._name)
                .where(consumed_fingerprints.c.created_at < Now(-max_age_seconds))
            )

    def _renew_lease(self) -> None:
        with self._database.open_connection() as connection:
            connection.execute(_RENEW_LEASE, {"consumer": self._name, "lease_owner": self._lease_owner})


class LostLeaseError(ScorelineError):
    """This process was suspended or disconnected for longer than its lease, and another acquired it."""
