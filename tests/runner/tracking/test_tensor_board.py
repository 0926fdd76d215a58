"""Everything is read back by TensorBoard's own reader."""

import io
import math
import shutil
import sys
import textwrap

import imageio
import numpy as np
import pytest
import yaml
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from runner.config.launch import Launch
from runner.config.saved import write_config
from runner.config.schema import check_config
from runner.tracking.interface import RunInfo
from runner.tracking.metrics_file import MetricsFile
from runner.tracking.tensor_board import TensorBoardLogger, add_evaluation
from tests.runner.runs import TINY_PPO

TINY = (*TINY_PPO, "collector.num_envs=2", "eval.max_steps=5")


def read(folder):
    return EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()


def curve(events, name):
    return [(event.step, event.value) for event in events.Scalars(name)]


def text(events, name):
    (event,) = events.Tensors(name)
    return event.tensor_proto.string_val[0].decode()


def assert_holds_the_rows_of(run):
    events = read(run.folder)
    names = {name for row in run.rows for name in row} - {"frames"}
    assert set(events.Tags()["scalars"]) == names
    for name in names:
        assert curve(events, name) == [(x["frames"], np.float32(x[name])) for x in run.rows if name in x]


def test_it_holds_the_config_and_one_history_after_a_resume_from_an_earlier_checkpoint(train, resume):
    run = train(*TINY, "logger=tensorboard", "checkpoint.every_frames=128", "name='<b>*a*</b>'")
    assert_holds_the_rows_of(run)
    config = text(read(run.folder), "config")
    assert yaml.safe_load(textwrap.dedent(config)) == run.config
    assert "&lt;b&gt;*a*&lt;/b&gt;" in markdown_to_safe_html(config)
    running = plugin_event_accumulator.EventAccumulator(str(run.folder / "tensorboard")).Reload()

    shutil.rmtree(run.folder / "checkpoints/frames-000000000256")
    assert resume(run, "total_frames=384").status == 0
    assert_holds_the_rows_of(run)
    assert [event.step for event in running.Reload().Tensors("loss/value")] == [64, 128, 192, 256, 320, 384]
    assert '"status": "finished"' in text(read(run.folder), "summary")


def test_added_beside_wandb_at_a_resume_both_have_the_whole_run(server, train, resume):
    run = train(*TINY, "logger=wandb", "logger.tags=[a]")
    assert resume(run, "logger=[tensorboard,wandb]", "total_frames=320").status == 0
    assert_holds_the_rows_of(run)
    (remote,) = server.runs.values()
    assert remote.column("frames") == [64, 128, 192, 256, 320]
    assert run.config["logger"]["tags"] == ["a"]
    assert run.config["choices"]["logger"] == "[tensorboard,wandb]"


def test_each_logger_of_a_list_has_its_own_settings_which_a_resume_keeps(tmp_path):
    (tmp_path / "logger").mkdir()
    (tmp_path / "logger/mine.yaml").write_text("_target_: my.Logger\nproject: own\n")

    def loggers(*overrides):
        launch = Launch.compose(overrides, 0, tmp_path, tmp_path, None)
        write_config(tmp_path, launch.config)
        found = check_config(launch.config).loggers
        return {each.name.rpartition(".")[2]: each.arguments.get("project") for each in found}

    three = {"WandbLogger": "it's", "Logger": "b", "TensorBoardLogger": None}
    settings = ('logger.project="it\'s"', "logger.also.mine.project=b")
    assert loggers("logger=[mine,wandb,tensorboard]", *settings) == three
    assert loggers(f"resume={tmp_path}", "logger=[mine,wandb,tensorboard]") == three
    assert loggers(f"resume={tmp_path}", "logger=wandb") == {"WandbLogger": "it's"}
    assert loggers(f"resume={tmp_path}", "logger=[none,mine]") == {"Logger": "own"}


def test_a_folder_that_cannot_be_written_ends_no_run(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").write_text("in the way")
    run = train(*TINY, "logger=tensorboard")
    assert run.summary["status"] == "finished"
    assert f"stops nothing: cannot write in {run.folder / 'tensorboard'}" in run.err


def test_rows_that_could_not_be_written_arrive_later(tmp_path):
    logger = TensorBoardLogger(RunInfo(tmp_path, "run", None, {}, 10))
    (tmp_path / "tensorboard").touch()
    with pytest.raises(OSError, match="cannot write"):
        logger.log({"frames": 1, "x": 0.5})
    (tmp_path / "tensorboard").unlink()
    logger.log({"frames": 2, "x": math.inf})
    assert curve(read(tmp_path), "x") == [(1, 0.5), (2, math.inf)]


def test_a_missing_package_is_named_at_the_start(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    run = train(*TINY, "logger=tensorboard")
    assert run.summary["frames"] == 0
    assert "pip install '.[tensorboard]'" in run.err


def test_a_video_becomes_a_gif_that_outlasts_a_resume_and_a_broken_one_costs_nothing_else(tmp_path):
    video = tmp_path / "a.mp4"
    imageio.mimwrite(video, [np.full((32, 640, 3), 40 * n, np.uint8) for n in range(6)], fps=30)
    row = {"frames": 5, "film": video, "lost": tmp_path / "none.mp4", "x": 1.0}
    MetricsFile(RunInfo(tmp_path, "run", None, {}, 10)).log(row)
    TensorBoardLogger(RunInfo(tmp_path, "run", None, {}, 10, start_frames=5)).log({"frames": 6, "x": 2.0})
    events = read(tmp_path)
    assert curve(events, "x") == [(5, 1.0), (6, 2.0)]
    (event,) = events.Images("film")
    gif = Image.open(io.BytesIO(event.encoded_image_string))
    assert (event.step, gif.size, gif.n_frames) == (5, (320, 16), 3)

    add_evaluation(tmp_path, 6, {"return_mean": 3.0, "video": video})
    later = EventAccumulator(str(tmp_path / "tensorboard/evaluate")).Reload()
    assert curve(later, "evaluate/return_mean") == [(6, 3.0)]
    assert later.Tags()["images"] == ["evaluate/video"]


def test_checkpoints_that_are_scored_out_of_order_are_written_in_order(tmp_path):
    """TensorBoard's default loader drops every point that an earlier step follows."""
    (tmp_path / "tensorboard").mkdir()
    for frames in (5000, 9000, 3000):
        add_evaluation(tmp_path, frames, {"return_mean": frames / 1000})
    events = EventAccumulator(str(tmp_path / "tensorboard/evaluate"), purge_orphaned_data=False).Reload()
    assert curve(events, "evaluate/return_mean") == [(3000, 3), (5000, 5), (9000, 9)]
