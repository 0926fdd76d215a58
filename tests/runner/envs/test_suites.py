"""`env=dmc`, `minatar`, `minigrid` and `popgym` in a run."""

from ctypes.util import find_library

import pytest

from runner import evaluate, load_results
from tests.collectors.envs.test_suites import needs_dmc

SHORT = ("total_frames=32", "collector.frames_per_batch=32", "collector.num_envs=2", "algo.hidden=[8]")
SHORT += ("algo.minibatch_size=16", "eval.episodes=1", "eval.max_steps=6")


@pytest.mark.parametrize(
    ("suite", "task", "env_steps"),
    [
        pytest.param("dmc", "cheetah-run", 64, marks=needs_dmc),
        ("minatar", "freeway", 32),
        ("minigrid", "Empty-5x5", 32),
        ("popgym", "AutoencodeEasy", 32),
    ],
)
def test_a_task_trains_by_its_short_name_and_is_reported_under_its_suite(train, suite, task, env_steps):
    run = train(f"env={suite}", f"env.id={task}", *SHORT, "algo.epochs=1")
    assert (run.summary["status"], run.summary["env_steps"]) == ("finished", env_steps)
    assert load_results(run.folder)[["env", "env.id"]].to_numpy().tolist() == [[suite, task]]


@needs_dmc
@pytest.mark.skipif(not find_library("EGL"), reason="it renders with EGL")
@pytest.mark.slow
def test_a_video_of_dmc_has_an_image_for_each_frame_and_plays_in_real_time(train):
    import imageio

    run = train("env=dmc", "algo=sac", *SHORT, "algo.init_random_frames=30")
    assert evaluate.main([str(run.folder), "--video"]) == 0
    [path] = run.folder.rglob("*.mp4")
    with imageio.get_reader(path) as video:
        assert (video.count_frames(), video.get_meta_data()["fps"]) == (1 + 6, 1 / (2 * 0.01))
        assert video.get_data(0).std() > 10
