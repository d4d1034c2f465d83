"""Temporary Redis and PostgreSQL servers on free loopback ports, for the tests and the benchmarks."""

import errno
import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import redis

# Where scripts/test installs conda-forge's builds, and where Debian installs PostgreSQL's executables.
_EXTRA_SEARCH_DIRECTORIES = [
    Path(__file__).parent.parent / ".venv/servers/bin",
    *sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1],
]
# Only the most recent reservations are held. No test needs more.
_MAX_RESERVATIONS = 50
_reservations = []


def find_executable(name):
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, _EXTRA_SEARCH_DIRECTORIES)]))
    if path is None:
        raise RuntimeError(f"{name} is not installed. Run scripts/test, which installs it.")
    return path


def reserve_port():
    """Return a free TCP port that concurrent test runs will not take, even while its server is stopped.

    The port is below the ephemeral range, and is reserved by binding the UDP port of the same number.
    """
    while True:
        port, reservation = 15_000 + secrets.randbelow(17_000), socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError as error:
            reservation.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            _reservations.append(reservation)
            if len(_reservations) > _MAX_RESERVATIONS:
                _reservations.pop(0).close()
            return port


def wait_until(condition, timeout=30, ignored_exceptions=(), interval=0.02):
    """Call `condition` every `interval` seconds until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := condition():
                return result
        except ignored_exceptions:
            pass
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was still false after timeout={timeout} s")
        time.sleep(interval)


class Server:
    CRASH_SIGNAL = signal.SIGKILL

    def __init__(self):
        self.working_directory = Path(tempfile.mkdtemp(prefix="scoreline-"))
        self.port = reserve_port()
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.working_directory)

    def spawn_process(self, *command, **options):
        with (self.working_directory / "log").open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.working_directory, **options)

    def stop(self):
        """Stop without a clean shutdown, as in a crash."""
        if self.process is not None:
            self.process.send_signal(self.CRASH_SIGNAL)
            self.process.wait()
            self.process = None


class Redis(Server):
    def __init__(self, persistent=False, *, options=(), password=None):
        super().__init__()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        self._options = ["--save", "", "--appendonly", "yes" if persistent else "no", *map(str, options)]
        self._options += ["--repl-diskless-sync-delay", "0"]
        if password:
            self._options += ["--requirepass", password, "--masterauth", password]

    def start(self):
        self.spawn_process(
            find_executable("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), *self._options
        )
        wait_until(self.client.ping, ignored_exceptions=redis.ConnectionError)

    def replicate_from(self, primary):
        self.client.replicaof("127.0.0.1", primary.port)
        wait_until(lambda: self.client.info("replication")["master_link_status"] == "up")


class Sentinel(Server):
    """Monitors the server on `primary_port` as `reviews`, with a quorum of one."""

    def __init__(self, primary_port, password, primary_password, options=()):
        super().__init__()
        self._options = list(map(str, options))
        self.client = redis.Redis("127.0.0.1", self.port, password=password)
        (self.working_directory / "sentinel.conf").write_text(
            f"bind 127.0.0.1\nport {self.port}\nrequirepass {password}\n"
            f"sentinel monitor reviews 127.0.0.1 {primary_port} 1\n"
            f"sentinel auth-pass reviews {primary_password}\n"
            "sentinel down-after-milliseconds reviews 1500\n"
            "sentinel failover-timeout reviews 3000\n"
        )

    def start(self):
        self.spawn_process(
            find_executable("redis-server"), self.working_directory / "sentinel.conf", "--sentinel", *self._options
        )
        wait_until(self.client.ping, ignored_exceptions=redis.ConnectionError)


class Postgres(Server):
    """Runs with the default settings, so that commits are durable."""

    CRASH_SIGNAL = signal.SIGQUIT

    def __init__(self):
        super().__init__()
        self._database_names = (f"db{number}" for number in itertools.count())
        self.user_options = {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL refuses to run as root
        if self.user_options:
            shutil.chown(self.working_directory, **self.user_options)
        options = ["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        self.spawn_process(find_executable("initdb"), *options, **self.user_options)
        if self.process.wait():
            raise RuntimeError((self.working_directory / "log").read_text())

    def build_database_url(self, name="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def start(self):
        self.spawn_process(
            find_executable("postgres"),
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
            **self.user_options,
        )
        wait_until(lambda: self.execute_sql("SELECT 1"), timeout=120, ignored_exceptions=psycopg.OperationalError)

    def execute_sql(self, statement):
        with psycopg.connect(self.build_database_url(), autocommit=True) as connection:
            return connection.execute(statement)

    def create_database(self):
        name = next(self._database_names)
        self.execute_sql(f"CREATE DATABASE {name}")
        return self.build_database_url(name)
