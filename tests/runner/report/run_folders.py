"""Writes run folders whose every figure is known."""

import json

import yaml

GROUPS = {"collector": "single", "algo": "ppo", "env": "cartpole"}


def write_run(
    sweep, overrides, score=100.0, seconds=10.0, status="finished", name=None, settings=(), **summary
):
    """A run whose return rises in a line to `score` at 1,000 frames. `status=None` leaves no summary."""
    folder = sweep / f"job{len(list(sweep.glob('*'))):02}"
    (folder / ".hydra").mkdir(parents=True)
    (folder / ".hydra/overrides.yaml").write_text(yaml.safe_dump([f"{k}={v}" for k, v in overrides.items()]))
    config = {
        "choices": dict(GROUPS),
        "env": {"id": "CartPole-v1"},
        "eval": {"episodes": 10},
        "total_frames": 1000,
        "name": folder.name,
    }
    for key, value in (overrides | dict(settings)).items():
        *parents, leaf = ["choices", key] if key in GROUPS else key.lstrip("+").split(".")
        node = config
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    rows = [
        {
            "frames": 1000 * part,
            "train/return_mean": score * part,
            "perf/seconds": seconds * part,
            "perf/collect_seconds": 0.3 * seconds * part,
            "perf/update_seconds": 0.6 * seconds * part,
            "copies/policy_copies": 0,
            "copies/weight_bytes_copied": 4e6 * part,
            "copies/batch_bytes_copied": 0,
        }
        for part in (0.25, 0.5, 0.75, 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if status:
        summary |= {"format_version": 1, "status": status, "name": name or folder.name, "frames": 1000}
        summary |= {"train_seconds": seconds, "eval/return_mean": score if status == "finished" else None}
        (folder / "summary.json").write_text(json.dumps(summary))
    return folder
