import pytest

from runner.report import aggregate_tables
from runner.report.aggregate import aggregate
from runner.report.comparison import compare
from runner.report.metric import choose_metric
from runner.report.runs import read_runs
from tests.runner.report.run_folders import write_run

TWO_BY_TWO = {
    ("ppo", "A"): [0, 5],
    ("sac", "A"): [5, 10],
    ("ppo", "B"): [-300, -300],
    ("sac", "B"): [-250, -100],
}


def write(sweep, scores):
    """A score of None is a failed run. Each score is also logged as a loss and as a success rate."""
    for (algo, env), seeds in scores.items():
        for seed, score in enumerate(seeds):
            others = {"loss/value": score, "eval/success_rate": score}
            status = "failed" if score is None else "finished"
            write_run(sweep, {"algo": algo, "env.id": env, "seed": seed}, score or 0, status=status, **others)
    return sweep


def across(sweep, metric=None, lower=None, **options):
    runs = read_runs(sweep)
    return aggregate(compare("sweep", runs, choose_metric(runs, metric, lower)), **options)


def standings(result):
    return [(x.method.label, pytest.approx(x.score.value)) for x in result.standings]


def chances(result):
    return [(x.method.label, x.over.label, x.probability.value, x.tasks) for x in result.improvements]


def notes(result):
    return " ".join(aggregate_tables.standings(result).notes)


def test_by_default_each_task_spans_its_worst_run_to_its_best_and_the_notes_say_so(tmp_path):
    result = across(write(tmp_path, TWO_BY_TWO))
    # sac: 0.5, 1, 0.25, 1. ppo: 0, 0.5, 0, 0.
    assert standings(result) == [("sac", 0.75), ("ppo", 0)]
    assert chances(result) == [("sac", "ppo", (3.5 / 4 + 1) / 2, ["A", "B"])]
    assert "worst run in this report counts as 0" in notes(result)


@pytest.mark.parametrize(("metric", "lower"), [("loss/value", None), (None, True)])
def test_where_lower_is_better_every_order_turns(tmp_path, metric, lower):
    result = across(write(tmp_path, TWO_BY_TWO), metric, lower)
    assert standings(result) == [("ppo", 1), ("sac", 0.25)]
    assert chances(result) == [("ppo", "sac", 15 / 16, ["A", "B"])]
    assert standings(across(tmp_path, metric, lower, raw=True)) == [("ppo", -150), ("sac", -47.5)]
    runs = read_runs(tmp_path)
    assert compare("", runs, choose_metric(runs, metric, lower)).rankings[0].groups[0].label == "ppo"


def test_success_rates_are_not_normalised(tmp_path):
    write(tmp_path, {("ppo", "A"): [0.9], ("ppo", "B"): [0.1], ("sac", "A"): [1], ("sac", "B"): [0.2]})
    result = across(tmp_path, "eval/success_rate")
    assert standings(result) == [("sac", 0.6), ("ppo", 0.5)]
    assert aggregate_tables.standings(result).rows[0] == ["sac", "2/2", "0.6", "-"]  # one seed, no interval


def test_reference_scores_fix_the_scale(tmp_path):
    (reference := tmp_path / "human.yaml").write_text("A: [0, 2e1]\nB: [-500, 0]\nunused: [0, 1]")
    result = across(write(tmp_path, TWO_BY_TWO), reference=reference)
    # sac: 0.25, 0.5, 0.5, 0.8. ppo: 0, 0.25, 0.4, 0.4.
    assert standings(result) == [("sac", 0.5), ("ppo", 0.325)]
    assert "human.yaml" in notes(result)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A: [0, 1]", 'no scores for "B"'),
        ("A: [1, 0]\nB: [0, 1]", "higher is better; put the worse score first"),
        ("A: [0, .inf]", "write two numbers"),
        ("A: [no, yes]", "write two numbers"),
        ("A: [0, 1,000]", "write two numbers"),
        ("A: [0, 1]\nB: [0, 1]\nA: [0, 2]", "duplicate key"),
        ("A: 500", "gives 500 for A"),
        ("A,0,1", "must be YAML"),
        ("A: [", "cannot read"),
    ],
)
def test_a_bad_reference_file_is_refused(tmp_path, text, message):
    (reference := tmp_path / "human.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        across(write(tmp_path, {("ppo", "A"): [1], ("ppo", "B"): [1]}), reference=reference)


def test_methods_are_ranked_only_on_tasks_that_all_have_and_the_rest_is_named(tmp_path):
    more = {("ppo", "C"): [1, 2], ("sac", "C"): [None], ("dqn", "C"): [3], ("ppo", "D"): [None]}
    result = across(write(tmp_path, TWO_BY_TWO | more | {("ppo", "E"): [7], ("sac", "E"): [7]}))
    assert standings(result) == [("sac", 0.75), ("ppo", 0)]
    assert result.left_out == [
        "D is left out, as no job on it has a result.",
        "C is left out, as it has no score of sac.",
        "E is left out, as all its runs have one score; --reference would keep it.",
        "Left out for sharing fewer than two tasks with the others: dqn.",
    ]
    assert chances(result) == [
        ("sac", "ppo", pytest.approx((3.5 / 4 + 1 + 0.5) / 3), ["A", "B", "E"]),
        ("ppo", "dqn", 0, ["C"]),
    ]
    assert aggregate_tables.scores_by_task(result).rows[0][:4] == ["A", "not run", "2.5 (2/2)", "7.5 (2/2)"]


def test_the_settings_of_a_method_that_never_trained_are_not_listed(tmp_path):
    write_run(
        write(tmp_path, TWO_BY_TWO), {"algo": "dqn", "env.id": "A"}, status="failed", settings={"algo.x": 1}
    )
    assert across(tmp_path).differences == {}


def test_two_algorithms_on_a_task_each_are_not_one_method(tmp_path):
    result = across(write(tmp_path, {("ppo", "A"): [1, 2], ("sac", "B"): [1, 2]}), raw=True)
    assert (result.standings, result.improvements) == ([], [])


def test_a_method_that_loses_runs_is_also_scored_as_if_they_were_the_worst(tmp_path):
    steady = {("ppo", env): [0, 6, 6, 6] for env in "AB"}
    result = across(write(tmp_path, steady | {("sac", env): [10, 10, None, None] for env in "AB"}))
    rows = aggregate_tables.standings(result).rows
    assert [(*row[:3], row[4]) for row in rows] == [("sac", "4/8", "1", "0.5"), ("ppo", "8/8", "0.6", "0.6")]


def test_a_method_stays_one_whatever_presets_set_and_what_they_set_is_listed(tmp_path):
    for env, rate in [("A", 0.1), ("B", 0.2)]:
        preset = {"choices.preset": f"ppo_{env}"}
        write_run(tmp_path, {"env.id": env}, 1, settings=preset | {"algo.lr": rate})
        write_run(tmp_path, {"env.id": env, "algo.lr": 0.5}, 2, settings=preset | {"total_frames": 9})
    result = across(tmp_path)
    assert standings(result) == [("lr=0.5", 1), ("defaults", 0)]
    assert result.differences == {
        "preset": ["ppo_A (A); ppo_B (B)"],
        "algo.lr": ["lr=0.5: 0.5", "defaults: 0.1 (A); 0.2 (B)"],
    }
    assert "different total_frames on A, B" in notes(result)


def test_a_rate_tuned_for_each_algorithm_and_task_makes_no_new_method(tmp_path):
    for rate, (algo, env) in enumerate(TWO_BY_TWO):
        write_run(tmp_path, {"algo": algo, "env.id": env, "algo.lr": rate}, rate)
    assert standings(across(tmp_path)) == [("sac", 1), ("ppo", 0)]


def test_a_run_resumed_for_longer_is_not_pooled_with_its_method(tmp_path):
    for env, frames, score in [("A", 10, 1), ("A", 10, 1), ("A", 99, 1000), ("B", 20, 3), ("B", 20, 3)]:
        write_run(tmp_path, {"env.id": env}, score, settings={"total_frames": frames})
    result = across(tmp_path, raw=True)
    assert standings(result) == [("defaults", 2)]
    assert "total_frames=99" in notes(result)


def test_a_training_metric_belongs_to_the_env_that_was_trained_on(tmp_path):
    for bonus in (0, 1):
        write_run(tmp_path, {"env.kwargs.bonus": bonus, "eval.env.kwargs.bonus": 0})
    assert len(across(tmp_path).tasks) == 1
    assert across(tmp_path, "train/return_mean").tasks == ["CartPole-v1 (bonus=0)", "CartPole-v1 (bonus=1)"]


def test_a_metric_that_nobody_logged_is_refused_with_the_nearest(tmp_path):
    with pytest.raises(ValueError, match=r"did you mean eval/success_rate\?"):
        across(write(tmp_path, {("ppo", "A"): [1]}), "eval/sucess_rate")
