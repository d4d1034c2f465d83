"""Check that pyarrow is imported only when needed, and pandas never. Requires a new interpreter."""

import sys

from scoreline.files.columns import ColumnOptions
from scoreline.files.dataframes import is_dataframe
from scoreline.files.review_file import ReviewFile
from scoreline.files.writers import check_output


def main(csv_path, parquet_path):
    assert not is_dataframe([])
    assert check_output("-") == "csv"
    list(ReviewFile(csv_path).read_reviews())
    assert "pyarrow" not in sys.modules

    import pyarrow as pa

    from scoreline.files.annotate import write_annotated_rows
    from scoreline.files.arrow_conversion import build_string_array

    source = ReviewFile(parquet_path, ColumnOptions(keep=["at"]))
    list(source.read_reviews())
    for format in "csv", "jsonl", "parquet", "xlsx":
        write_annotated_rows(
            source, [pa.record_batch([build_string_array(["=1"])], ["label"])], f"{parquet_path}.{format}"
        )
    assert "pandas" not in sys.modules


if __name__ == "__main__":
    main(*sys.argv[1:])
