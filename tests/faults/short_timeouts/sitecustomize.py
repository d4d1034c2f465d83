"""Shorten the fault-recovery timeouts. Python imports this at start-up if its directory is on PYTHONPATH."""

from scoreline.db import leases
from scoreline.worker import timeouts

leases.LEASE_SECONDS = 4.0
timeouts.MIN_SCORING_SECONDS = 1.0
timeouts.SHUTDOWN_GRACE_SECONDS = 0.5
timeouts.MAX_SUSPENSION_SECONDS = 1.0
