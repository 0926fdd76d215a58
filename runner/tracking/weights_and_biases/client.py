"""The W&B client, set up so that it never prompts, waits without end or calls anything but its server."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

# The client reads these once, and the user's own values win.
DEFAULTS = {
    "WANDB_SILENT": "true",  # also spares a call to the server at login
    "WANDB_CONSOLE": "off",  # or it would upload every redraw of the progress bar
    "WANDB_INIT_TIMEOUT": "15",
    "WANDB_FINISH_TIMEOUT": "30",
    "WANDB_ERROR_REPORTING": "false",
    # The default is the cloud metadata address, and the probe has no switch.
    "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": "http://127.0.0.1:9",
}


def load_client() -> ModuleType:
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    import wandb

    return wandb


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """For a process that goes on: its own later use of W&B gets none of our settings."""
    ours = [name for name in (*DEFAULTS, "WANDB_SERVICE") if name not in os.environ]
    try:
        yield
    finally:
        if "WANDB_SERVICE" in ours and "WANDB_SERVICE" in os.environ and load_client().run is None:
            load_client().teardown()
        for name in DEFAULTS.keys() & ours:
            os.environ.pop(name, None)


def login_problem() -> str | None:
    """Why the client cannot go online, if it cannot. The server is not asked."""
    wandb = load_client()
    try:
        if (mode := wandb.setup().settings.mode) not in ("online", "run", "shared"):
            return f"its own settings say {mode}"
        # Beside a run of the user's own, login() always answers no.
        return None if wandb.run or wandb.login(prompt=False, verify=False) else "not logged in"
    except wandb.Error as error:
        return first_line(error)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
