import json
import math

import pytest

from runner.report import table
from runner.report.comparison import compare
from runner.report.runs import read_runs
from tests.runner.report.run_folders import write_run


def compared(sweep):
    return compare("sweep", read_runs(sweep))


def labels(sweep):
    return [[group.label for group in ranking.groups] for ranking in compared(sweep).rankings]


def test_seeds_are_grouped_and_ranked_by_interquartile_mean_then_by_time(tmp_path):
    jobs = [("single", [1, 2, 4, 9000], 1), ("multisync", [5] * 4, 20), ("multiasync", [5] * 4, 10)]
    for collector, scores, seconds in jobs:
        for seed, score in enumerate(scores):
            write_run(tmp_path, {"collector": collector, "total_frames": 1000, "seed": seed}, score, seconds)
    comparison = compared(tmp_path)
    assert (comparison.varied, comparison.fixed) == (["collector"], {"total_frames": "1000"})
    assert [
        (g.label, len(g.runs), g.score.value, g.throughput.value) for g in comparison.rankings[0].groups
    ] == [
        ("multiasync", 4, 5, 100),
        ("multisync", 4, 5, 50),
        ("single", 4, 3, 1000),
    ]


def test_settings_that_follow_from_an_override_or_from_the_seed_did_not_vary(tmp_path):
    for algo, rate in [("ppo", 0.1), ("sac", 0.2)]:
        for seed in (0, 1):
            settings = {"algo.lr": rate, "record": f"data/{seed}"}
            folder = write_run(tmp_path, {"algo": algo, "seed": seed}, settings=settings)
            (folder / ".hydra/config.yaml").write_text("record: data/${seed}")
    assert compared(tmp_path).varied == ["algo"]


def test_a_typed_override_that_follows_from_the_seed_did_not_vary(tmp_path):
    for seed in (0, 1):
        overrides = {"seed": seed, "record": "data/${seed}"}
        folder = write_run(tmp_path, overrides, settings={"record": f"data/{seed}"})
        (folder / ".hydra/config.yaml").write_text("record: data/${seed}")
    assert compared(tmp_path).varied == []


def test_two_spellings_of_a_value_are_one_group(tmp_path):
    write_run(tmp_path, {"algo.lr": "1e-3"}, settings={"algo.lr": 0.001})
    write_run(tmp_path, {"++algo.lr": 0.001})
    write_run(tmp_path, {}, score=0, settings={"algo.lr": 0.5})
    assert labels(tmp_path) == [["lr=0.001", "lr=0.5"]]


def test_sampled_values_are_shown_rounded_but_grouped_exactly(tmp_path):
    for rate in (0.012345678901234, 0.012345678901235):
        write_run(tmp_path, {"algo.lr": rate})
    assert labels(tmp_path) == [["lr=0.012346", "lr=0.012346"]]


def test_a_run_that_was_resumed_with_a_change_is_not_taken_for_another_seed(tmp_path):
    write_run(tmp_path, {"seed": 0})
    write_run(tmp_path, {"seed": 1}, score=200, settings={"total_frames": 2000, "resume": "here"})
    assert labels(tmp_path) == [["total_frames=2000", "total_frames=1000"]]


def test_each_environment_has_its_own_ranking(tmp_path):
    for env, scores in [("Pendulum-v1", (-900, -200)), ("Acrobot-v1", (-80, -100))]:
        for algo, score in zip(("ppo", "sac"), scores, strict=True):
            write_run(tmp_path, {"env.id": env, "algo": algo}, score)
    assert labels(tmp_path) == [["ppo", "sac"], ["sac", "ppo"]]


def test_only_finished_runs_score_and_the_others_are_listed_with_their_reason(tmp_path):
    write_run(tmp_path, {"algo": "ppo", "seed": 0}, score=-10)
    write_run(tmp_path, {"algo": "ppo", "seed": 1}, score=500, status="interrupted")
    write_run(tmp_path, {"algo": "sac", "seed": 0}, score=500, status=None)
    for seed in (0, 1):
        refused = write_run(tmp_path, {"algo": "dqn", "seed": seed}, status="failed", error="no")
        (refused / "config.yaml").unlink()
    comparison = compared(tmp_path)
    (ranking,) = comparison.rankings
    assert [(group.label, group.scores) for group in ranking.groups] == [("ppo", [-10]), ("sac", [])]
    assert [group.score and group.score.value for group in ranking.groups] == [-10, None]
    assert [(problem.status, problem.names) for problem in comparison.problems] == [
        ("failed", ["job03", "job04"]),
        ("interrupted", ["job01"]),
        ("unfinished", ["job02"]),
    ]


def test_without_evaluations_the_last_training_return_ranks(tmp_path):
    for algo, score in [("ppo", 1), ("sac", 2)]:
        folder = write_run(tmp_path, {"algo": algo, "eval.episodes": 0}, score)
        (folder / "summary.json").write_text('{"status": "finished", "eval/return_mean": null}')
    assert labels(tmp_path) == [["sac", "ppo"]]
    write_run(tmp_path, {"algo": "a2c"})
    assert [x.env for x in compared(tmp_path).rankings] == ["CartPole-v1", "CartPole-v1 (not evaluated)"]


def test_the_folder_above_a_sweep_is_refused_with_the_sweep_as_the_remedy(tmp_path):
    write_run(tmp_path / "monday", {})
    with pytest.raises(ValueError, match=r"holds no runs; try .*monday"):
        read_runs(tmp_path)


def evaluated(sweep, overrides, evaluations, in_summary):
    folder = write_run(sweep, overrides)
    with (folder / "metrics.jsonl").open("a") as file:
        for frames, score in evaluations.items():
            print(json.dumps({"frames": frames, "eval/return_mean": score}), file=file)
        print(json.dumps({"frames": 1000}), file=file)
    summary = json.loads((folder / "summary.json").read_text()) | {"eval/return_mean": in_summary}
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


@pytest.mark.parametrize(
    ("evaluations", "in_summary", "reason"),
    [
        ({500: 10, 750: None, 1000: None}, None, "NaN or infinite"),
        ({500: 10, 750: None, 1000: None}, math.nan, "NaN or infinite"),  # as the first release wrote it
        ({500: 10}, None, "final weights were not evaluated"),
        ({500: 10}, 10, "final weights were not evaluated"),  # likewise
    ],
)
def test_an_earlier_evaluation_never_stands_in_for_the_final_one(tmp_path, evaluations, in_summary, reason):
    evaluated(tmp_path, {"algo": "ppo"}, evaluations, in_summary)
    assert compared(tmp_path).rankings[0].groups[0].score is None  # nor does the training return
    evaluated(tmp_path, {"algo": "sac"}, {1000: 5}, 5)
    evaluated(tmp_path, {"algo": "sac", "seed": 1}, evaluations, in_summary)
    comparison = compared(tmp_path)
    cells = [(group.label, *[*table.results(group).values()][:2]) for group in comparison.rankings[0].groups]
    assert cells == [("sac", "1/2", "5"), ("ppo", "0/1", "-")]
    (problem,) = comparison.problems
    assert (problem.status, sorted(problem.names)) == ("no score", ["job00", "job02"])
    assert reason in problem.reason


def test_the_summary_has_the_score_of_a_run_whose_rows_were_cut_short(tmp_path):
    folder = write_run(tmp_path, {}, score=70)
    (folder / "metrics.jsonl").write_text('{"frames": 500, "eval/return_mean": 10}\n')
    assert compared(tmp_path).rankings[0].groups[0].scores == [70]


def test_scores_are_compared_only_on_the_task_that_they_were_measured_on(tmp_path):
    write_run(tmp_path, {"env.kwargs.size": 5}, 3)
    write_run(tmp_path, {"env.kwargs.size": 9}, 2)
    write_run(tmp_path, {"env.kwargs.size": 7, "eval.env.kwargs.size": 9}, 1)
    write_run(tmp_path, {"env.id": "Easy-v0", "env.kwargs.size": 9, "eval.env.id": "CartPole-v1"}, 4)
    write_run(tmp_path, {"env.id": "Maze-v0", "env.wrappers": [{"_target_": "a.Bonus"}]}, 5)
    write_run(
        tmp_path, {"env.id": "Maze-v0", "env.wrappers": [{"_target_": "b"}], "eval.env.wrappers": []}, 6
    )
    assert {x.env: [group.scores for group in x.groups] for x in compared(tmp_path).rankings} == {
        "CartPole-v1 (size=5)": [[3]],
        "CartPole-v1 (size=9)": [[4], [2], [1]],
        'Maze-v0 (wrappers=[{"_target_": "a.Bonus"}])': [[5]],
        "Maze-v0 (wrappers=[])": [[6]],
    }


def test_a_seed_in_the_kwargs_or_a_key_that_is_newer_than_a_run_makes_no_new_group(tmp_path):
    for seed, newer in enumerate([{}, {"eval.deterministic": True, "graphs": "auto"}]):
        folder = write_run(tmp_path, {"seed": seed}, settings={"env.kwargs.level": seed, **newer})
        (folder / ".hydra/config.yaml").write_text("env: {kwargs: {level: '${seed}'}}")
    assert labels(tmp_path) == [["defaults"]]


def test_every_setting_that_differs_is_listed_with_who_has_which_value(tmp_path):
    for algo, settings in [("ppo", {"algo.lr": 0.01}), ("mine", {"algo.lr": 0.5, "algo.bonus": 2})]:
        for collector in ("single", "ray"):
            write_run(tmp_path, {"collector": collector, "algo": algo}, settings=settings)
    assert table.differences(compared(tmp_path).rankings[0]) == {
        "algo.bonus": "not set (ppo); 2 (mine)",
        "algo.lr": "0.01 (ppo); 0.5 (mine)",
    }


@pytest.mark.parametrize(
    ("sources", "sizes"),
    [
        ({0: ["a0/0"], 1: ["a0/1"], 2: ["a0/2"]}, [3]),
        ({0: ["a/0", "b/0"], 1: ["a/1", "b/1"]}, [2, 2]),
        ({0: ["a/0", "a/1"], 1: ["a/0", "a/1"]}, [2, 2]),
        ({0: ["a/0"], 1: ["a/0"]}, [2]),
        ({0: ["a/1"], 1: ["a/2"]}, [1, 1]),
    ],
)
def test_runs_that_each_start_from_their_own_seeds_folder_are_one_group(tmp_path, sources, sizes):
    for seed, folders in sources.items():
        for folder in folders:
            write_run(tmp_path, {"seed": seed, "init_from": folder})
    assert [len(group.runs) for group in compared(tmp_path).rankings[0].groups] == sizes


def test_a_seed_that_is_added_to_those_of_an_older_release_joins_their_group(tmp_path):
    write_run(tmp_path, {"seed": 0})
    write_run(tmp_path, {"seed": 1}, settings={"env.non_finite": "error"})
    write_run(tmp_path, {"seed": 0, "env.non_finite": "drop"})
    [ranking] = compare("", read_runs(tmp_path)).rankings
    assert sorted(len(group.runs) for group in ranking.groups) == [1, 2]


def test_a_pruned_trial_is_marked_and_not_ranked_on_the_seed_that_finished(tmp_path):
    write_run(tmp_path, {"algo.lr": 1, "seed": 0}, score=500)
    write_run(tmp_path, {"algo.lr": 1, "seed": 1}, status="pruned")
    write_run(tmp_path, {"algo.lr": 2, "seed": 0}, score=10)
    comparison = compared(tmp_path)
    assert [table.results(group)["return"] for group in comparison.rankings[0].groups] == ["10", "pruned"]
    assert [(problem.status, problem.names) for problem in comparison.problems] == [("pruned", ["job01"])]
