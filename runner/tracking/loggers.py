"""A run's loggers as one, in which none can end the run or silence another."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner.storage.run_folder import FILE_ONLY
from runner.tracking.interface import Logger
from runner.tracking.metrics_file import MetricsFile

log = logging.getLogger(__name__)


class Loggers:
    """The first shows progress, and also hears of it between rows. One that fails still gets the next row."""

    def __init__(self, loggers: Sequence[Logger]) -> None:
        self._loggers = loggers
        self._warned_of: set[int] = set()

    @property
    def unwritten_rows(self) -> list[str]:
        return [row for each in self._loggers if isinstance(each, MetricsFile) for row in each.unwritten_rows]

    def show_progress(self, row: Mapping[str, float]) -> None:
        for logger in self._loggers[:1]:
            with self._guard(logger):
                logger.log(row)

    def log(self, row: Mapping[str, float | Path]) -> None:
        for logger in self._loggers:
            with self._guard(logger):
                logger.log(row)

    def close(self, summary: Mapping[str, Any]) -> None:
        self._warned_of.clear()
        for logger in reversed(self._loggers):
            with self._guard(logger):
                logger.close(summary)

    @contextmanager
    def _guard(self, logger: Logger) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if id(logger) not in self._warned_of:
                self._warned_of.add(id(logger))
                cause = error if isinstance(error, OSError) else repr(error)
                log.warning("The logger %s failed, which stops nothing: %s", type(logger).__name__, cause)
                log.warning("Its traceback:", exc_info=error, extra=FILE_ONLY)
