"""Run real scoreline processes against the given servers, for the tests and the benchmarks."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import sqlalchemy as sa

import scoreline
from scoreline.db.urls import parse_url
from scoreline.ingest.submitter import Submitter
from scoreline.settings import Settings
from tests.servers import wait_until

SCORELINE_COMMAND = [sys.executable, "-m", "scoreline"]


class BackgroundProcess(subprocess.Popen):
    """A command that runs in the background, with its output in a file."""

    def __init__(self, command, directory, **options):
        with tempfile.NamedTemporaryFile(dir=directory, suffix=".log", delete=False) as log:
            self.log_path = Path(log.name)
            super().__init__(command, stdout=log, stderr=log, cwd=directory, **options)

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_for_log(self, expected_text, timeout=60):
        """Wait until the log contains `expected_text`. Fail if the process exits first."""
        wait_until(lambda: expected_text in self.log or self.poll() is not None, timeout)
        assert expected_text in self.log, self.log
        return self

    def get_descendants(self):
        return psutil.Process(self.pid).children(recursive=True) if self.poll() is None else []

    def signal_process_tree(self, signal_number):
        for process in [psutil.Process(self.pid), *self.get_descendants()] if self.poll() is None else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)

    def kill_process_tree(self):
        self.signal_process_tree(signal.SIGKILL)
        self.wait()


class Cluster:
    def __init__(self, database_url, broker_url, directory):
        self.database_url, self.broker_url, self.working_directory = database_url, broker_url, directory
        self.client = scoreline.Client(database_url, broker_url or "")
        self.submitter = Submitter(Settings.from_environment(database_url, broker_url or ""))
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("SCORELINE_")} | {
            "SCORELINE_DATABASE_URL": database_url,
            "SCORELINE_BROKER_URL": broker_url or "",
            "SCORELINE_CACHE_DIR": str(Path(directory) / "cache"),
        }
        self._engine = sa.create_engine(parse_url(database_url), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        self._processes = []

    @property
    def database(self):
        return self.submitter.database

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        for process in self._processes:
            process.kill_process_tree()
            if error:
                print(process.log[-4000:], file=sys.stderr)
        self.client.close()
        self.submitter.close()

    def run_cli(self, *arguments, status=0, input=None, **environment):
        """Run a scoreline command to completion, and assert that it exits with `status` and no traceback."""
        options = {"cwd": self.working_directory, "env": self.environment | environment, "input": input, "timeout": 120}
        completed = subprocess.run(
            [*SCORELINE_COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
        )
        assert completed.returncode == status, completed.stderr
        assert "Traceback" not in completed.stderr, completed.stderr
        return completed

    def start_cli(self, *arguments, stdin=subprocess.DEVNULL, command=SCORELINE_COMMAND, **environment):
        options = {"env": self.environment | environment, "stdin": stdin}
        self._processes.append(BackgroundProcess([*command, *map(str, arguments)], self.working_directory, **options))
        return self._processes[-1]

    def spawn_worker(self, processes=1, **environment):
        return self.start_cli("worker", *(["--processes", processes] if processes else []), **environment).wait_for_log(
            "is ready"
        )

    def fetch_rows(self, query, **parameters):
        with self._engine.connect() as connection:
            result = connection.execute(sa.text(query), parameters)
            return [tuple(row) for row in result] if result.returns_rows else None

    def fetch_value(self, query, **parameters):
        return self.fetch_rows(query, **parameters)[0][0]

    def expire_all_leases(self):
        """Expire every batch and consumer lease, so that a test need not wait for those of a killed process."""
        for table in "scoreline_batches", "scoreline_readers":
            self.fetch_rows(f"UPDATE {table} SET leased_until = '2000-01-01 00:00:00'")
