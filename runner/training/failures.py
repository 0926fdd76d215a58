"""Tells bad input, which deserves one short message, from a bug, which deserves its traceback."""

import sysconfig
import traceback
from pathlib import Path

from collectors.errors import OnecopyError
from runner.storage.redaction import without_secrets

_ROOT = Path(__file__).parents[2]
OUR_CODE = (f"{_ROOT / 'runner'}/", f"{_ROOT / 'collectors'}/")
LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<")


def speaks_for_itself(error: BaseException) -> bool:
    """Whether the message says it all: we raised it on purpose, or the system refused us a file."""
    return isinstance(error, OnecopyError | OSError) and not _involves_user_code(error)


def _involves_user_code(error: BaseException | None) -> bool:
    if error is None:
        return False
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    foreign = any(name.endswith(".py") and not name.startswith(OUR_CODE + LIBRARIES) for name in files)
    return foreign or _involves_user_code(error.__cause__)


def one_line(error: BaseException) -> str:
    lines = without_secrets(str(error)).strip().splitlines() or [""]
    message = lines[0] if len(lines) == 1 else f"{lines[0]} ... {lines[-1].strip()}"
    return message if speaks_for_itself(error) else f"{type(error).__name__}: {message}"
