"""Score 1,000,000 reviews under random faults, and compare each row with a fault-free run. Repeat for the peer.

    python -m benchmarks.soak --data DIRECTORY

Both systems get the same faults at the same points of their input, on an append-only Redis, with two workers. A
killed worker is restarted, as an init system would. The peer's producer retries until Redis accepts each message.
The peer's primary key rejects a duplicate row, and with it the rest of that message.
"""

import contextlib
import random
import signal
import threading
import time
from functools import partial

import kombu.exceptions
import psutil
import redis

from benchmarks import fasttext_peer
from benchmarks.harness import (
    build_argument_parser,
    convert_to_reviews,
    load_imdb_pairs,
    print_metrics,
    start_postgres_cluster,
)
from benchmarks.peers import Peer
from benchmarks.producers import BATCH_SIZE
from tests.servers import wait_until

WORKER_COUNT = 2
# Longer than a lease, so that a frozen worker's batch is reclaimed.
FREEZE_SECONDS = 25
# The peer is done when its queue is empty and no row has arrived for this long. Celery would redeliver after an hour.
SETTLE_SECONDS = 30


class FaultInjector:
    KINDS = ("kill_worker", "kill_child", "terminate_worker", "freeze_worker", "restart_redis", "flush_redis")
    KINDS += ("restart_postgres", "duplicate_message", "send_malformed_message")

    def __init__(self, cluster, start_worker, queue, has_work):
        self.cluster, self.start_worker, self.queue = cluster, start_worker, queue
        self.workers = [start_worker(worker_index) for worker_index in range(WORKER_COUNT)]
        self.resume_timers, self.has_work, self.faults_with_pending_work = [], has_work, 0

    def inject_fault(self, kind, worker_index):
        self.faults_with_pending_work += bool(self.has_work())
        with contextlib.suppress(psutil.NoSuchProcess):
            getattr(self, kind)(worker_index)
        self.restart_exited_workers()

    def restart_exited_workers(self):
        self.workers = [
            worker if worker.poll() is None else self.start_worker(index) for index, worker in enumerate(self.workers)
        ]

    def kill_worker(self, worker_index):
        self.workers[worker_index].kill_process_tree()

    def kill_child(self, worker_index):
        (self.workers[worker_index].get_descendants() or [self.workers[worker_index]])[0].kill()

    def terminate_worker(self, worker_index):
        self.workers[worker_index].terminate()
        self.workers[worker_index] = self.start_worker(worker_index)

    def freeze_worker(self, worker_index):
        """Suspend a worker and start a replacement. Resume it after FREEZE_SECONDS, and terminate it 5 s later."""
        frozen, self.workers[worker_index] = self.workers[worker_index], self.start_worker(worker_index)
        frozen.signal_process_tree(signal.SIGSTOP)
        self.resume_timers.append(threading.Timer(FREEZE_SECONDS, frozen.signal_process_tree, [signal.SIGCONT]))
        self.resume_timers.append(threading.Timer(FREEZE_SECONDS + 5, frozen.terminate))
        for timer in self.resume_timers[-2:]:
            timer.start()

    def restart_redis(self, _):
        self.restart_server(self.cluster.redis)

    def restart_postgres(self, _):
        self.restart_server(self.cluster.postgres)

    def restart_server(self, server):
        server.stop()
        time.sleep(1)
        server.start()

    def flush_redis(self, _):
        self.cluster.redis.client.flushall()

    def duplicate_message(self, _):
        if message := self.cluster.redis.client.lindex(self.queue, -1):
            self.cluster.redis.client.rpush(self.queue, *[message] * 3)

    def send_malformed_message(self, _):
        self.cluster.redis.client.rpush(self.queue, b"\xff not a message")


def iterate_batches_with_faults(injector, plan, pairs):
    """Yield one message's reviews at a time, while another thread injects faults at even intervals of the input."""
    fault_interval, fault_timer = len(pairs) // (len(plan) + 1), None
    for start in range(0, len(pairs), BATCH_SIZE):
        if start and start % fault_interval < BATCH_SIZE and start // fault_interval <= len(plan):
            if fault_timer:
                fault_timer.join()
                time.sleep(1)  # lets the workers restart
            fault_timer = threading.Timer(0.1, injector.inject_fault, plan[start // fault_interval - 1])
            fault_timer.start()
        yield pairs[start : start + BATCH_SIZE]
    for thread in [fault_timer, *injector.resume_timers] if fault_timer else []:
        thread.join()


def run_scoreline(pairs, plan):
    with start_postgres_cluster(persistent_redis=True) as cluster:
        cluster.client.jobs()
        get_pending_count = partial(cluster.fetch_value, "SELECT sum(pending) FROM scoreline_jobs")
        injector = FaultInjector(
            cluster, lambda _: cluster.start_cli("worker", "--processes", 1), "scoreline:work", get_pending_count
        )
        job = cluster.client.submit(
            review
            for batch in iterate_batches_with_faults(injector, plan, pairs)
            for review in convert_to_reviews(batch)
        )
        injector.restart_exited_workers()
        job.wait(timeout=300)
        return injector, cluster.fetch_rows(
            "SELECT review_id, coalesce(label, reason), probability FROM scoreline_results"
        )


def run_peer(pairs, plan):
    with start_postgres_cluster(persistent_redis=True) as cluster:
        peer = Peer("batched", cluster)
        injector = FaultInjector(
            cluster,
            lambda worker_index: peer.start_worker(f"peer{worker_index}"),
            "celery",
            partial(peer.redis.llen, "celery"),
        )
        for batch in iterate_batches_with_faults(injector, plan, pairs):
            wait_until(
                lambda batch=batch: peer.enqueue_reviews(batch) or True,
                ignored_exceptions=(kombu.exceptions.KombuError, redis.RedisError),
            )
        last_counts, last_change_time = None, time.monotonic()
        while time.monotonic() - last_change_time < (SETTLE_SECONDS if plan else 5):
            injector.restart_exited_workers()
            if (
                counts := (cluster.fetch_value("SELECT count(*) FROM peer_scores"), peer.redis.llen("celery"))
            ) != last_counts:
                last_counts, last_change_time = counts, time.monotonic()
            time.sleep(1)
        return injector, cluster.fetch_rows("SELECT review_id, label, probability FROM peer_scores")


def main():
    parser = build_argument_parser(__doc__, reviews=1_000_000, faults=54, seed=0)
    parser.add_argument("--only", choices=["scoreline", "batched"])
    options = parser.parse_args()
    fasttext_peer.train_model(options.data)
    pairs, rng = load_imdb_pairs(options.data, options.reviews), random.Random(options.seed)
    plan = [
        (FaultInjector.KINDS[index % len(FaultInjector.KINDS)], rng.randrange(WORKER_COUNT))
        for index in range(options.faults)
    ]
    rng.shuffle(plan)
    for system, run_system in ("scoreline", run_scoreline), ("batched", run_peer):
        if options.only in (None, system):
            expected = {review_id: outcome for review_id, *outcome in run_system(pairs, [])[1]}
            assert len(expected) == len(pairs)
            injector, rows = run_system(pairs, plan)
            result_ids = {review_id for review_id, *_ in rows}
            different = sum(expected[review_id] != outcome for review_id, *outcome in rows)
            counts = {
                "lost": len(expected) - len(result_ids),
                "doubled": len(rows) - len(result_ids),
                "different": different,
            }
            print_metrics(
                system=system, faults=len(plan), with_work_waiting=injector.faults_with_pending_work, **counts
            )


if __name__ == "__main__":
    main()
