"""`collector.num_workers=auto`. A run stores the word, so each machine that it resumes on decides anew."""

from typing import Any

from collectors.errors import InputError
from collectors.runtime.limits import usable_cores

AUTO = "auto"


def count_workers(collector: Any, policy_device: object) -> int:
    """The most workers that have a core each and share the batch evenly. No other setting is changed."""
    if collector.kind == "ray" and collector.address:
        raise InputError(
            "collector.num_workers=auto counts this machine's cores, not those of the cluster at "
            f"collector.address={collector.address}; give a number"
        )
    if isinstance(policy_device, tuple):
        return len(policy_device)
    cores = usable_cores()
    if collector.asynchronous or collector.overlap:
        cores -= 1  # the learner works at the same time
    if collector.kind == "ray":
        cores = int(cores / max(collector.resources.get("CPU", 1), 1))
    shared = collector.num_envs or collector.frames_per_batch
    return max(count for count in range(1, max(cores, 1) + 1) if shared % count == 0)
