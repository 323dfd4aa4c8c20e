"""Keeps a bug that one job's data brings out from reaching the other jobs of a call."""

import structlog

log = structlog.get_logger()


def report_bug(doing: str, mark: str, error: Exception) -> str:
    """Log the traceback, and return words for the job's check. The error's own text may quote a secret."""
    log.error("loop.failed", loop=f"{doing}:{mark}", exc_info=error)
    return f"runferry could not {doing} this job because of a bug ({type(error).__name__}). The daemon's log has more"
