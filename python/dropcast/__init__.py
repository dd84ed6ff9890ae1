"""Exports PyTorch models with all of their dropout, and runs dropcast on them."""

from dropcast._errors import ExportError
from dropcast._export import export
from dropcast._run import Results, RunError, run

__all__ = ["ExportError", "Results", "RunError", "export", "run"]
