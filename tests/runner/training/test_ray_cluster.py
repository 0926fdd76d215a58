"""The runner on a Ray cluster that loses a node."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]

# In a process of its own, since Ray allows one connection per process and other tests hold one.
SCRIPT = """
import pathlib, subprocess, sys, time, ray
from ray.cluster_utils import Cluster

folder = pathlib.Path(sys.argv[1])
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
run = None
try:
    doomed = cluster.add_node(num_cpus=1)
    ray.init(cluster.address, logging_level="WARNING")
    # With one of the head's two seats taken, an actor has to sit on each node. The seat is for its successor.
    on_head = [{"ray.io/node-id": cluster.head_node.node_id}]
    seat = ray.util.placement_group([{"CPU": 1}], bundle_label_selector=on_head)
    assert seat.wait(60)
    run = subprocess.Popen([
        sys.executable, "-m", "runner", "collector=ray", f"collector.address={cluster.address}",
        "collector.max_restarts=1", "logger=none", "eval.every_frames=0", f"hydra.run.dir={folder}",
    ])
    metrics = folder / "metrics.jsonl"
    while run.poll() is None and not (metrics.exists() and metrics.read_text().count("\\n") >= 5):
        time.sleep(0.02)
    ray.util.remove_placement_group(seat)
    cluster.remove_node(doomed)
    assert run.wait() == 0
    assert sum(node["Alive"] for node in ray.nodes()) == 1, "the cluster must outlive the run"
finally:
    if run:
        run.kill()
    ray.shutdown()
    cluster.shutdown()
"""


def test_ppo_solves_cartpole_on_two_nodes_while_one_is_removed(tmp_path):
    folder = tmp_path / "run"
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, folder], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    restarts = [row["perf/worker_restarts"] for row in rows if "perf/worker_restarts" in row]
    assert (restarts[0], restarts[-1]) == (0, 1)
    assert json.loads((folder / "summary.json").read_text())["eval/return_mean"] >= 475
