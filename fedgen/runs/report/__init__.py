"""A run for people to read: report.html, and the same figures for TensorBoard."""

from fedgen.runs.report.board import require_tensorboard, write_tensorboard
from fedgen.runs.report.contents import Contents
from fedgen.runs.report.page import write_report

__all__ = ["Contents", "require_tensorboard", "write_report", "write_tensorboard"]
