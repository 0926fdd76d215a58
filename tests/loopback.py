"""Settings that keep W&B and Ray on this machine. Tests and benchmarks apply them before importing either."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path


def stay_on_loopback():
    # A scratch home hides the user's W&B login, and the file in it stops Ray asking which cloud it is on.
    home = Path(tempfile.mkdtemp(prefix="onecopy-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for name in [name for name in os.environ if name.startswith(("WANDB_", "RAY_ADDRESS"))]:
        del os.environ[name]
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        WANDB_BASE_URL="http://127.0.0.1:9",
        WANDB_ERROR_REPORTING="false",
        WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
    )
