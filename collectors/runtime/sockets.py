"""Where Unix sockets go. Their paths have a limit of about a hundred bytes, which a TMPDIR can use up."""

import os

_LONGEST_PATH = 103  # on macOS; Linux allows 107
_SHORT_FOLDER = "/tmp"


def folder_for_sockets(preferred: str, bytes_beneath: int) -> str:
    return preferred if len(os.fsencode(preferred)) + bytes_beneath <= _LONGEST_PATH else _SHORT_FOLDER
