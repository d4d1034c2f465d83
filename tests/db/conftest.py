import pytest

from tests.pgbouncer import PgBouncer


@pytest.fixture(scope="package")
def pgbouncer(postgres):
    with PgBouncer(postgres) as server:
        yield server
