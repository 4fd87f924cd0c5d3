"""Moved to repertory._report.page."""

from repertory._report.page import write_report

__all__ = ["write_report"]
