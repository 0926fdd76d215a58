"""The W&B client, set up so that it never prompts, waits without end or calls anything but its server."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
GRACE_SECONDS = 30  # beyond the client's own timeouts, should it overrun them
TEARDOWN_SECONDS = 5  # by then each run has ended, or has been given up on


def load_client() -> ModuleType:
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    import wandb

    # Or its first summary would import pandas, only to learn that no value is a DataFrame.
    wandb.util.pd_available = "pandas" in sys.modules
    return wandb


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """For a process that goes on: its own later use of W&B gets none of our settings."""
    ours = [name for name in (*DEFAULTS, "WANDB_SERVICE") if name not in os.environ]
    try:
        yield
    finally:
        if "WANDB_SERVICE" in ours and "WANDB_SERVICE" in os.environ and load_client().run is None:
            ends_within(TEARDOWN_SECONDS, _teardown)
        for name in DEFAULTS.keys() & ours:
            os.environ.pop(name, None)


def _teardown() -> None:
    """The client waits for its service process without limit, and exits if that has died."""
    with suppress(Exception, SystemExit):
        load_client().teardown()


def ends_within(seconds: float | None, work: Callable[[], None]) -> bool:
    """Work that does not is left to its thread, which will not keep the process from ending."""
    thread = threading.Thread(target=work, name="wandb-call", daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()


def patience() -> float | None:
    """The longest that starting and finishing a run may take. The service process is not asked."""
    settings = load_client().Settings()
    with suppress(ValueError):  # a malformed variable, of which the run's start has warned
        settings.update_from_env_vars(os.environ)
    if not settings.finish_timeout:
        return None
    return settings.init_timeout + settings.finish_timeout + GRACE_SECONDS


def login_problem() -> str | None:
    """Why the client cannot go online, if it cannot. The server is not asked."""
    wandb = load_client()
    try:
        if (mode := wandb.setup().settings.mode) not in ("online", "run", "shared"):
            return f"its own settings say {mode}"
        # While the user has a run of their own, login() always answers no.
        return None if wandb.run or wandb.login(prompt=False, verify=False) else "not logged in"
    except Exception as error:  # a service process that cannot start raises many kinds
        return first_line(error)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
