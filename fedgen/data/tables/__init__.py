"""Label tables: text files with one row per image, as people and spreadsheets save them."""

from fedgen.data.tables.rows import Row, read_table

SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".txt")

__all__ = ["SUFFIXES", "Row", "read_table"]
