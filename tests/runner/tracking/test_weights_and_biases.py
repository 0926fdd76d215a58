import json
import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from runner.tracking.interface import RunInfo
from runner.tracking.metrics_file import MetricsFile
from runner.tracking.weights_and_biases import WandbLogger, send_evaluation
from runner.tracking.weights_and_biases.client import DEFAULTS, load_client

CONFIG = {"seed": 3, "algo": {"lr": 0.01, "hidden": [64, 64]}}


def start(folder, start_frames=0, sweep=None, **settings):
    folder.mkdir(exist_ok=True)
    return WandbLogger(RunInfo(folder, "job", sweep, CONFIG, 1000, start_frames), **settings)


def log_frames(logger, frames, offset=0):
    for count in frames:
        logger.log({"frames": count, "train/return_mean": count + offset})


def train(folder, frames, status="finished", offset=0, **settings):
    logger = start(folder, **settings)
    log_frames(logger, frames, offset)
    logger.close({"status": status, "frames": frames[-1]})


def offline_records(folder):
    """The records of each offline run in a folder, as W&B's own tool reads them."""
    runs = []
    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(path)]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        runs.append([json.loads(line) for line in lines])
    return runs


def of_kind(records, kind):
    return [record[kind] for record in records if kind in record]


def lines_shown(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("runner")]


def offline_frames(records):
    return [row["item"]["frames"] for row in of_kind(records, "history")]


def test_without_a_login_the_run_is_kept_offline_and_one_line_says_how_to_sync(
    client, tmp_path, caplog, capfd
):
    folder = tmp_path / "a run"
    train(folder, [100, 200], status="failed")

    (records,) = offline_records(folder)
    assert CONFIG.items() <= of_kind(records, "run")[0]["config"]["update"].items()
    assert offline_frames(records) == [100, 200]
    assert any(m.get("glob_name") == "*" and m["step_metric"] == "frames" for m in of_kind(records, "metric"))
    assert of_kind(records, "exit")[0]["exit_code"] == 1
    (line,) = lines_shown(caplog)
    assert "not logged in" in line
    *command, path = shlex.split(line.partition("later: ")[2])
    assert command == ["wandb", "sync"]
    assert list(Path(path).glob("*.wandb"))
    assert capfd.readouterr() == ("", "")


def test_the_printed_command_uploads_an_offline_run(server, tmp_path, caplog):
    train(tmp_path, [100, 200], mode="offline")
    assert not server.runs
    command = shlex.split(lines_shown(caplog)[0].partition("later: ")[2])
    subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    (run,) = server.runs.values()
    assert (run.column("frames"), run.exit_code) == ([100, 200], 0)


def test_offline_segments_have_their_own_ids_and_one_group(client, tmp_path):
    train(tmp_path, [100], status="interrupted")
    train(tmp_path, [200], start_frames=100)
    first, second = (of_kind(records, "run")[0] for records in offline_records(tmp_path))
    assert first["run_id"] != second["run_id"]
    assert first["run_group"] == second["run_group"] != ""


def test_a_logged_in_user_gets_config_history_and_link_online(server, tmp_path, caplog):
    caplog.set_level(logging.INFO, "runner")
    logger = start(tmp_path, project="mine", tags=["a"])
    log_frames(logger, [100, 200])
    logger.log({"frames": 200, "eval/return_mean": 7.0, "loss/value": float("nan")})
    logger.close({"status": "finished", "eval/return_mean": 7.0, "error": None})

    ((run_id, run),) = server.runs.items()
    assert CONFIG.items() <= run.config.items()
    assert [run.fields[name] for name in ("project", "displayName", "tags")] == ["mine", "job", ["a"]]
    assert run.column("frames") == run.column("_step") == [100, 200]
    assert run.history[-1]["eval/return_mean"] == run.summary["eval/return_mean"] == 7
    assert lines_shown(caplog) == [f"W&B run: {server.url}/tester/mine/runs/{run_id}"]


def test_each_job_of_a_sweep_is_its_own_run_with_its_true_status_in_one_group(server, tmp_path):
    os.environ["WANDB_RUN_ID"] = "left-over"
    for seed, status in enumerate(["finished", "failed", "interrupted", "pruned"]):
        train(tmp_path / status, [100], status, offset=seed, sweep="sweep")
    assert [
        (run.fields["groupName"], run.column("train/return_mean"), run.summary["status"], run.exit_code)
        for run in server.runs.values()
    ] == [
        ("sweep", [100], "finished", 0),
        ("sweep", [101], "failed", 1),
        ("sweep", [102], "interrupted", 255),
        ("sweep", [103], "pruned", 0),
    ]


def test_long_groups_are_shortened_to_what_the_service_takes_and_stay_apart(server, tmp_path):
    for number, group in enumerate(["g" * 128, "g" * 200 + "a", "g" * 200 + "a", "g" * 200 + "b"]):
        train(tmp_path / str(number), [100], sweep=group)
    whole, first, second, other = (run.fields["groupName"] for run in server.runs.values())
    assert whole == "g" * 128 != first == second != other
    assert first.startswith("g" * 100)


def test_a_temporary_folder_too_long_for_a_socket_does_not_matter(server, tmp_path, monkeypatch):
    (long := tmp_path / ("t" * 90)).mkdir()
    os.environ["TMPDIR"] = str(long)
    monkeypatch.setattr("tempfile.tempdir", None)
    train(tmp_path / "run", [100])
    (run,) = server.runs.values()
    assert (run.column("frames"), run.exit_code) == ([100], 0)


def test_a_resume_from_before_the_last_upload_doubles_no_frames(server, tmp_path):
    train(tmp_path, [50, 100, 150], status="failed")
    train(tmp_path, [150, 200], start_frames=100)
    (run,) = server.runs.values()
    assert (run.column("frames"), run.exit_code) == ([50, 100, 150, 200], 0)


def test_a_resume_sends_the_rows_that_a_killed_run_never_uploaded(server, tmp_path):
    log_frames(MetricsFile(RunInfo(tmp_path, "job", None, CONFIG, 1000)), [50, 100, 150, 200])
    train(tmp_path, [50], status="failed")
    train(tmp_path, [200, 250], start_frames=150, offset=1)
    (run,) = server.runs.values()
    assert run.column("frames") == [50, 100, 150, 200, 250]
    assert run.column("train/return_mean") == [50, 100, 150, 201, 251]


def test_a_link_file_of_format_1_still_names_the_run_to_continue(server, tmp_path):
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/link.json").write_text(
        '{"project": "old", "entity": "tester", "group": "g", "name": "first", "online_id": "abc",'
        ' "offline_ids": [], "format_version": 1}'
    )
    train(tmp_path, [200], start_frames=100)
    assert {"project": "old", "groupName": "g", "displayName": "first"}.items() <= server.runs[
        "abc"
    ].fields.items()


@pytest.mark.slow
def test_rows_logged_during_an_outage_arrive_after_it(server, tmp_path):
    logger = start(tmp_path)
    log_frames(logger, [100, 200])
    server.wait_until(lambda: any(run.history for run in server.runs.values()))
    server.outage = 503
    log_frames(logger, [300, 400])
    server.wait_until(lambda: server.refused >= 2)
    log_frames(logger, [500])
    server.outage = None
    logger.close({"status": "finished"})
    (run,) = server.runs.values()
    assert (run.column("frames"), run.exit_code) == ([100, 200, 300, 400, 500], 0)


@pytest.mark.parametrize("status", [503, 401])
@pytest.mark.slow
def test_a_server_that_refuses_at_the_start_leaves_a_whole_offline_run(server, tmp_path, caplog, status):
    os.environ["WANDB_INIT_TIMEOUT"] = "2"
    server.outage = status
    train(tmp_path, [100, 200])
    (records,) = offline_records(tmp_path)
    assert offline_frames(records) == [100, 200]
    assert "wandb sync" in lines_shown(caplog)[-1]


def test_an_agents_job_that_cannot_reach_the_server_is_kept_offline_in_its_sweep(server, tmp_path):
    os.environ.update(WANDB_SWEEP_ID="sweep", WANDB_RUN_ID="job", WANDB_PROJECT="swept")
    server.outage = 401
    train(tmp_path, [100, 200])
    (records,) = offline_records(tmp_path)
    assert offline_frames(records) == [100, 200]
    assert {"sweep_id": "sweep", "project": "swept"}.items() <= of_kind(records, "run")[0].items()


def test_an_outage_that_outlasts_the_run_does_not_hang_its_end(server, tmp_path, caplog):
    os.environ["WANDB_FINISH_TIMEOUT"] = "1"
    logger = start(tmp_path)
    log_frames(logger, [100, 200])
    server.wait_until(lambda: any(run.history for run in server.runs.values()))
    server.outage = 503
    logger.close({"status": "finished"})
    (path,) = tmp_path.glob("wandb/run-*")
    assert f"wandb sync {path}" in lines_shown(caplog)[-1]


def test_a_video_is_uploaded_and_a_missing_one_costs_only_itself(server, tmp_path, caplog):
    (tmp_path / "clip.mp4").write_bytes(b"film")
    logger = start(tmp_path)
    logger.log({"frames": 100, "eval/video": tmp_path / "gone.mp4"})
    logger.log({"frames": 200, "eval/video": tmp_path / "clip.mp4"})
    logger.close({"status": "finished"})
    (run,) = server.runs.values()
    assert run.files[run.history[-1]["eval/video"]["path"]] == b"film"
    assert "gone.mp4" in lines_shown(caplog)[-1]


def test_a_later_evaluation_joins_the_run_and_changes_nothing_else(server, tmp_path):
    train(tmp_path, [100, 200], status="interrupted", tags=["a"])
    (tmp_path / "summary.json").write_text('{"status": "interrupted"}')
    (tmp_path / "clip.mp4").write_bytes(b"film")
    send_evaluation(tmp_path, {"return_mean": 9.0, "video": tmp_path / "clip.mp4"})
    (run,) = server.runs.values()
    assert run.files[run.history[-1]["evaluate/video"]["path"]] == b"film"
    assert run.summary["evaluate/return_mean"] == 9
    assert (run.column("frames"), run.exit_code, run.fields["jobType"]) == ([100, 200], 255, "train")
    assert CONFIG.items() <= run.config.items()


def test_evaluating_a_run_that_is_still_training_does_not_end_it(server, tmp_path):
    logger = start(tmp_path)
    log_frames(logger, [100, 200])
    server.wait_until(lambda: any(run.history for run in server.runs.values()))
    send_evaluation(tmp_path, {"return_mean": 9.0})
    training, evaluation = server.runs.values()
    assert training.exit_code is None
    assert evaluation.fields["groupName"] == training.fields["groupName"]
    assert evaluation.column("evaluate/return_mean") == [9]
    logger.close({"status": "finished"})


def test_a_run_without_wandb_stays_without(server, tmp_path):
    os.environ["WANDB_MODE"] = "disabled"
    train(tmp_path, [100])
    del os.environ["WANDB_MODE"]
    send_evaluation(tmp_path, {"return_mean": 9.0})
    assert not server.runs
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "value"), [("WANDB_MODE", "offline"), ("WANDB_API_KEY", "not a key")])
def test_an_offline_setting_or_a_malformed_key_gives_an_offline_run(server, tmp_path, name, value):
    os.environ[name] = value
    train(tmp_path, [100])
    assert not server.runs
    assert len(list(tmp_path.glob("wandb/offline-run-*/*.wandb"))) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "of"}, "logger.mode=of.*offline"),
        ({"mode": "online"}, "not logged in.*wandb login"),
        ({"project": "a/b"}, "logger.project.*a/b"),
        ({"tags": ["x" * 65]}, "logger.tags.*64"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(client, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        start(tmp_path, **settings)


def test_error_reports_and_the_metadata_probe_are_off_unless_the_user_says(client):
    for name in DEFAULTS:
        del os.environ[name]
    os.environ["WANDB_FINISH_TIMEOUT"] = "77"
    load_client()
    assert not client.env.error_reporting_enabled()
    settings = client.Settings()
    settings.update_from_env_vars(os.environ)
    assert settings.x_stats_coreweave_metadata_base_url.startswith("http://127.0.0.1:")
    assert settings.finish_timeout == 77
