"""Every field of a user's `Settings` is a key of the config."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import yaml

from runner.algorithms.ppo import PPO, PPOSettings
from tests.runner.runs import TINY_PPO


@dataclass(frozen=True)
class Curiosity:
    width: int = 8
    rate: float = 0.1


class Mine(PPO):
    @dataclass(frozen=True)
    class Settings(PPOSettings):
        coef: float = 0.5
        sizes: tuple[int, ...] = (1, 2)
        label: str = "${text}"
        curiosity: Curiosity = field(default_factory=Curiosity)
        shaping: Callable = abs  # no file can hold it

    def learn(self, batch, progress, skip):
        return {**super().learn(batch, progress, skip), "train/coef": self.settings.coef}


class Edited(Mine):
    @dataclass(frozen=True)
    class Settings(Mine.Settings):
        coef: float = 0.75


MINE = (*TINY_PPO, f"algo._target_={__name__}.Mine")


def test_defaults_are_stored_and_a_resume_keeps_them_although_the_class_has_changed(
    train, resume, monkeypatch
):
    run = train(*MINE, "algo.curiosity.width=3")
    expected = {"coef": 0.5, "sizes": [1, 2], "label": "${text}", "curiosity": {"width": 3, "rate": 0.1}}
    assert expected.items() <= run.config["algo"].items()
    assert "shaping" not in run.config["algo"]
    monkeypatch.setattr(Mine, "Settings", Edited.Settings)
    frames = 2 * run.summary["frames"]
    assert resume(run, f"total_frames={frames}").summary["frames"] == frames
    assert set(run.column("train/coef")) == {0.5}


@pytest.mark.parametrize("plus", ["", "+", "++"])
def test_a_default_is_overridden_with_or_without_a_plus(command, plus):
    assert yaml.safe_load(command(*MINE, f"{plus}algo.coef=2", "--cfg", "job").out)["algo"]["coef"] == 2


def test_a_mistyped_key_is_matched_against_the_classs_own(train):
    assert "did you mean algo.coef?" in train(*MINE, "algo.coeff=2").err


def test_a_run_from_before_a_default_was_stored_resumes_with_it_or_with_an_override(train, resume):
    run = train(*MINE)
    config = run.config
    for name in ("coef", "sizes", "weight_decay", "norm"):
        del config["algo"][name]
    (run.folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert resume(run, f"total_frames={2 * run.summary['frames']}", "algo.coef=0.25").status == 0
    assert (run.column("train/coef")[-1], run.config["algo"]["sizes"]) == (0.25, [1, 2])


def test_a_resume_takes_a_plus_before_a_default_that_is_stored(train, resume):
    run = train(*MINE)
    assert resume(run, f"total_frames={2 * run.summary['frames']}", "+algo.coef=0.25").status == 0
    assert run.column("train/coef")[-1] == 0.25
