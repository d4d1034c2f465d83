"""A temporary PgBouncer in transaction mode, in front of a test's PostgreSQL."""

import shutil
import signal
from contextlib import ExitStack

import psycopg

from tests.servers import Server, find_executable, wait_until


class PgBouncer(Server):
    """Rotates its server connections, so that consecutive transactions of one client run in different sessions."""

    CRASH_SIGNAL = signal.SIGKILL

    def __init__(self, postgres, **settings):
        super().__init__()
        self.postgres = postgres
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": self.working_directory,
            "auth_type": "trust",
            "auth_file": "users.txt",
            "pool_mode": "transaction",
            "server_round_robin": 1,
            **settings,
        }
        lines = ["[databases]", f"* = host=127.0.0.1 port={postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.working_directory / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        (self.working_directory / "users.txt").write_text('"postgres" "right"\n')
        if postgres.user_options:  # PgBouncer refuses to run as root too
            shutil.chown(self.working_directory, **postgres.user_options)

    def start(self):
        self.spawn_process(
            shutil.which("/usr/sbin/pgbouncer") or find_executable("pgbouncer"),
            "pgbouncer.ini",
            **self.postgres.user_options,
        )
        url = f"postgresql://postgres:right@127.0.0.1:{self.port}/postgres"
        wait_until(lambda: psycopg.connect(url).close() is None, ignored_exceptions=psycopg.OperationalError)

    def get_url(self, direct_url):
        return direct_url.replace(f":{self.postgres.port}/", f":{self.port}/")

    def open_pool(self, direct_url, session_count=2):
        """Open `session_count` server sessions to the database at `direct_url`, and return its pooled URL."""
        url = self.get_url(direct_url)
        with ExitStack() as stack:
            for _ in range(session_count):
                stack.enter_context(psycopg.connect(url)).execute("SELECT 1")  # each holds a transaction open
        return url
