"""Tells a worker that hangs from one that was paused together with its collector."""

from time import monotonic

_UNWATCHED_SECONDS = 1.0


class StallTimer:
    """How long a worker has gone without progress.

    Time in which nobody was watching may have been a pause of the whole job (Ctrl-Z, `scontrol suspend`), so
    the count starts again after it. It does so once in each stall, or a busy caller would never see a hang.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._progress = self._start = self._watched = self._watching_since = monotonic()
        self._excused = False

    def seconds(self, heartbeat: float = 0.0) -> float:
        now = monotonic()
        if heartbeat > self._progress:
            self._progress, self._start, self._excused = heartbeat, heartbeat, False
        if now - max(self._watched, self._progress) > _UNWATCHED_SECONDS:
            self._watching_since = now
            if not self._excused:
                self._start, self._excused = now, True
        self._watched = now
        return now - self._start

    def progressed(self, seconds_ago: float) -> None:
        """For a heartbeat that has to be asked for, and so may be from before a pause."""
        self._progress = self._start = max(monotonic() - seconds_ago, self._watching_since)
        self._excused = False
