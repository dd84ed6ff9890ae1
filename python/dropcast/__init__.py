"""Exports PyTorch models with all of their dropout, and runs dropcast on them."""

from dropcast._cluster import Cluster, run
from dropcast._errors import ExportError, RunError
from dropcast._export import export
from dropcast._options import Options
from dropcast._results import Results

__all__ = ["Cluster", "ExportError", "Options", "Results", "RunError", "export", "run"]
