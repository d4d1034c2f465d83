"""Find the header among the first rows of a table, which may start with title lines."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from scoreline.files.columns import ColumnOptions, is_numeric

# Covers the title lines, plus enough data rows to estimate the column count.
HEADER_SEARCH_ROWS = 60
TITLE_LINES_NOTE = "Lines skipped above the header: {}."
EMPTY_ROWS_NOTE = "Empty rows skipped: {}."


class Header(NamedTuple):
    row_index: int
    has_text_column: bool
    width_match_ratio: float  # the fraction of later non-empty rows that have as many cells as the header

    @property
    def rank(self) -> tuple[bool, float]:
        """The sort key that compares the headers found with different delimiters. Greater is more plausible."""
        return self.has_text_column, self.width_match_ratio


def find_header(rows: Sequence[Sequence[str]], options: ColumnOptions) -> Header | None:
    """Return the header, or None if `rows` is not a table of two or more columns."""
    # The number of non-blank cells in each non-empty row, by row index.
    value_counts = {i: count for i, row in enumerate(rows) if (count := sum(bool(cell.strip()) for cell in row))}
    frequencies = Counter(count for count in value_counts.values() if count > 1)
    modal_count = max(frequencies, key=lambda count: (frequencies[count], count), default=1)
    multi_cell_indexes = [i for i in value_counts if len(rows[i]) > 1]
    # A title has fewer values than a data row. A header may have one fewer, if the first column is an unnamed index.
    complete_indexes = [i for i in multi_cell_indexes if value_counts[i] + (not rows[i][0].strip()) >= modal_count]
    candidate_indexes = [
        i
        for i in multi_cell_indexes
        if (value_counts[i] > 1 or i in complete_indexes) and _has_text_column_name(rows, i, options)
    ]
    # If a title also contains the text column's name, the header is the candidate with more values.
    header_index = max(candidate_indexes[:2], key=lambda i: min(value_counts[i], modal_count), default=None)
    if header_index is None or sum(i < header_index for i in complete_indexes) > 5:
        if not complete_indexes:
            return None
        header_index = complete_indexes[0]
    width_matches = [len(rows[i]) == len(rows[header_index]) for i in value_counts if i > header_index]
    width_match_ratio = sum(width_matches) / len(width_matches) if width_matches else 1.0
    return Header(header_index, header_index in candidate_indexes, width_match_ratio)


def find_single_column_header(rows: Sequence[Sequence[str]], options: ColumnOptions) -> int | None:
    """Return the index of the first row whose only value is the text column's name, among the first 6 rows."""
    for row_index, row in enumerate(rows[:6]):
        values = [cell for cell in row if cell.strip()]
        if len(values) == 1 and options.matches_text_column(values[0]):
            return row_index
    return None


def _has_text_column_name(rows: Sequence[Sequence[str]], row_index: int, options: ColumnOptions) -> bool:
    """Return whether the row names the text column.

    A data row may also contain a cell such as "review". It differs from a header in that it has numeric cells, or
    that other rows repeat the value.
    """
    row = rows[row_index]
    for column_index, cell in enumerate(row):
        if options.matches_text_column(cell):
            if not any(any(previous_row) for previous_row in rows[:row_index]):
                return True
            column = slice(column_index, column_index + 1)  # a slice, because other rows may be shorter
            is_repeated = any(other_row[column] == row[column] and other_row != row for other_row in rows)
            return not is_repeated and not any(map(is_numeric, row))
    return False
