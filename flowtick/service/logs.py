"""Logs as one JSON object a line, on standard error. JSON keeps a caller's text from forging a line."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

_logger = logging.getLogger("flowtick")


def log(level: str, event: str, /, *, error: BaseException | None = None, **fields: Any) -> None:
    _logger.log(logging.getLevelNamesMapping()[level.upper()], event, exc_info=error, extra={"fields": fields})


class _Formatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self.service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self.service,
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure(service: str, level: str) -> None:
    """Send this process's logs, the libraries' warnings among them, through the formatter."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service))
    logging.basicConfig(level=logging.ERROR if level == "error" else logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    _logger.setLevel(level.upper())
