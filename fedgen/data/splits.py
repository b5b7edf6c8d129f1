"""The names under which the table and parquet readers import the wording of a failed read."""

from fedgen.data.faults import damaged, reading

__all__ = ["damaged", "reading"]
