"""The SQL examples in docs/sql.md, parsed for the tests and the benchmarks."""

import re
from pathlib import Path

_MARKDOWN = (Path(__file__).parent.parent / "docs/sql.md").read_text()
_SECTIONS_BY_HEADING = dict(re.findall(r"^##+ (.*)\n((?:(?!##).*\n)*)", _MARKDOWN, re.MULTILINE))
# Only the example queries have third-level headings.
EXAMPLE_QUERY_HEADINGS = re.findall(r"^### (.*)", _MARKDOWN, re.MULTILINE)


def run_documented_query(cluster, heading):
    """Run the SQL block under `heading` whose first comment names the cluster's dialect, and return its rows."""
    dialect = "SQLite" if cluster.database_url.startswith("sqlite") else "PostgreSQL"
    (sql,) = re.findall(rf"```sql\n--.*{dialect}.*\n([^`]*)```", _SECTIONS_BY_HEADING[heading])
    return cluster.fetch_rows(sql)
