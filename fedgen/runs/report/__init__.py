"""A run for people to read: report.html, and the same figures for TensorBoard."""

from fedgen.runs.report.contents import Contents
from fedgen.runs.report.page import write_report
from fedgen.runs.report.tensorboard import require_tensorboard, write_tensorboard

__all__ = ["Contents", "require_tensorboard", "write_report", "write_tensorboard"]
