"""Passes rows as one JSON parameter, so that a statement's text does not depend on the row count."""

from collections.abc import Iterable, Sequence

import msgspec


def build_rowset_sql(dialect: str, **column_types: str) -> str:
    """Return SQL for a table `rowset` over the parameter `rows`. `column_types` maps column names to SQL types."""
    if dialect == "postgresql":
        rows, cell = "jsonb_array_elements(CAST(:rows AS jsonb))", "value ->> {}"
    else:
        rows, cell = "json_each(:rows)", "json_extract(value, '$[{}]')"
    columns = (
        f"CAST({cell.format(index)} AS {sql_type}) AS {name}"
        for index, (name, sql_type) in enumerate(column_types.items())
    )
    return f"(SELECT {', '.join(columns)} FROM {rows}) AS rowset"


def encode_rowset(rows: Iterable[Sequence[object]]) -> str:
    return msgspec.json.encode(list(rows)).decode()
