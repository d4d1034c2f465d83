"""The benchmark fixture: reviews, and a database, worker, API server, file and table that are created on first use."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from benchmarks.harness import start_postgres_cluster, start_sqlite_cluster
from benchmarks.producers import flatten_review, write_csv
from tests.servers import wait_until
from tests.web.server import ApiClient

# The source that the queries in docs/sql.md filter on.
SOURCE = "shop"
_WARM_UP_REVIEW_COUNT = 1_000


class BenchmarkEnvironment(ExitStack):
    def __init__(self, database, reviews):
        super().__init__()
        self.database, self.reviews = database, reviews
        self.metadata_fields = list(reviews[0].get("metadata", ()))
        self.options = {"keep_text": bool(self.metadata_fields)}
        self.flags = [
            *(f"--keep={name}" for name in self.metadata_fields),
            *["--keep-text"] * bool(self.metadata_fields),
        ]
        self.job_id = None

    @cached_property
    def base_cluster(self):
        """A cluster with no worker. It includes Redis if the database is PostgreSQL."""
        cluster = self.enter_context(start_sqlite_cluster() if self.database == "sqlite" else start_postgres_cluster())
        cluster.client.jobs()
        return cluster

    @cached_property
    def cluster(self):
        """`base_cluster`, with a warm worker on PostgreSQL."""
        if self.base_cluster.broker_url:
            self.base_cluster.spawn_worker(processes=None)
            self.base_cluster.client.submit(self.reviews[:_WARM_UP_REVIEW_COUNT], shadow=True).wait()
        return self.base_cluster

    @cached_property
    def api(self):
        """The HTTP server. On SQLite, it scores in its own processes."""
        api = self.enter_context(ApiClient(self.cluster, processes=None))
        api.fetch_results(api.submit_job(self.reviews[:_WARM_UP_REVIEW_COUNT], shadow=True))
        return api

    @cached_property
    def file(self):
        write_csv(path := Path(self.base_cluster.working_directory) / "reviews.csv", self.reviews)
        return path

    @cached_property
    def table(self):
        """The name of an application table that contains the reviews, in scoreline's database."""
        columns = [*flatten_review(self.reviews[0]), "customer"]
        rows = ((*flatten_review(review).values(), f"c-{index % 5_000}") for index, review in enumerate(self.reviews))
        types = (f"{name} {'integer' if name == 'rating' else 'text'}" for name in columns)
        self.cluster.fetch_rows(f"CREATE TABLE reviews ({', '.join(types)})")
        database = self.cluster.database
        with database.begin_transaction() as connection:
            cursor = connection.connection.cursor()
            if database.is_postgresql:
                with cursor.copy("COPY reviews FROM STDIN") as copy:
                    for row in rows:
                        copy.write_row(row)
            else:
                cursor.executemany(f"INSERT INTO reviews VALUES ({', '.join('?' * len(columns))})", rows)
        self.cluster.fetch_rows("ANALYZE reviews")
        return "reviews"

    def ensure_stored_job(self):
        """Return the id of the job that exports, queries and views read, scoring it on the first call."""
        if self.job_id is None:
            self.job_id = self.cluster.client.submit(self.reviews, source=SOURCE, **self.options).wait().id
        return self.job_id

    def run_command(self, *arguments):
        process = self.base_cluster.start_cli(*arguments)
        assert process.wait() == 0, process.log

    def wait_for_source(self, source):
        """Wait until every review has a result under `source`."""
        count_query = f"SELECT coalesce(sum(scored + rejected), 0) FROM scoreline_jobs WHERE source = '{source}'"
        poll_interval = min(0.1, 0.002 + len(self.reviews) / 2e6)
        with self.cluster.database.open_connection() as connection:
            wait_until(
                lambda: connection.exec_driver_sql(count_query).scalar() == len(self.reviews),
                3_600,
                interval=poll_interval,
            )
