"""The durations, in seconds, that bound a worker's recovery from a fault.

Read them as `timeouts.NAME` at the point of use, so that tests can override them when a process starts.
"""

# Enough to read a large model from a slow disk and to compile its kernels on a busy machine.
MODEL_LOAD_SECONDS = 120.0
# The scoring timeout of an empty batch. It absorbs scheduling delays on a busy machine.
MIN_SCORING_SECONDS = 5.0
# How long a scoring process may take to finish its batch at shutdown.
SHUTDOWN_GRACE_SECONDS = 6.0
# For the final writes to a database that may be unreachable. With the grace period, shutdown takes under 10 s.
SHUTDOWN_CLEANUP_SECONDS = 2.0
# How long a scoring process may stay suspended before it is killed. Profilers and debuggers suspend it for less.
MAX_SUSPENSION_SECONDS = 10.0
# How long a process claims no batches of a model that it failed to use.
MODEL_BACKOFF_SECONDS = 15.0
