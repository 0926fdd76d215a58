"""Quantities as people read them, for the console and the report. An unknown one is a dash."""

import math

UNKNOWN = "-"


def format_number(value: float | None) -> str:
    """Three significant digits, or more where the whole part has more: 0.0123, 21.4, 12,345."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_bytes(count: float | None) -> str:
    if count is None or not math.isfinite(count):
        return UNKNOWN
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{format_number(count)} TB"


def format_seconds(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return UNKNOWN
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"
