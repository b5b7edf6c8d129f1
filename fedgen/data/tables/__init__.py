"""Label tables: text files with one row per image, as people and spreadsheets save them."""

from fedgen.data.tables.rows import Row, has_files_and_labels, read_table

SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".txt")

__all__ = ["SUFFIXES", "Row", "has_files_and_labels", "read_table"]
