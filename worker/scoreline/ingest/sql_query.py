"""Reading reviews from the rows of a SQL query."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from scoreline.db.source_query import Page, SourceQuery
from scoreline.files.columns import ColumnOptions, Columns
from scoreline.files.rows import RowChunk
from scoreline_schema.review import Reviews


class ReviewQuery(SourceQuery):
    """A query, and the options that map its columns to review fields."""

    def __init__(self, sql: str, url: str, column_options: ColumnOptions) -> None:
        super().__init__(sql, url)
        self.column_options = column_options

    def choose_columns(self, column_names: Sequence[str], first_page: Page) -> Columns:
        return RowChunk.from_values(column_names, first_page).choose_columns(self.column_options, "The query")

    @contextmanager
    def read_reviews(self) -> Iterator[tuple[Columns, Iterator[Reviews]]]:
        """Run the query, and yield the chosen columns and an iterator of validated chunks."""
        with self.execute_query() as (column_names, pages):
            first_page = next(pages, [])
            columns = self.choose_columns(column_names, first_page)
            yield (
                columns,
                (
                    RowChunk.from_values(column_names, page).to_reviews(columns)
                    for page in chain([first_page], pages)
                    if page
                ),
            )
