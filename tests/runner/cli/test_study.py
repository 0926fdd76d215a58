import optuna
import pytest
import yaml

from tests.runner.runs import DIAL

# Two updates, so that the return is 3 * (pay + 2).
STUDY = ("-m", *DIAL, "hydra/sweeper=optuna", "total_frames=20")


def best(sweep):
    results = yaml.safe_load((sweep.folder / "optimization_results.yaml").read_text())
    return results["best_params"], results["best_value"]


@pytest.mark.slow
def test_optuna_maximises_the_evaluation_return_past_failed_trials(train):
    sweep = train(*STUDY, "hydra/sweeper/sampler=grid", "+env.kwargs.pay=1,5,inf,2")
    assert best(sweep) == ({"+env.kwargs.pay": 5}, 3 * (5 + 2))
    assert (sweep.status, "3 of 4 jobs finished" in sweep.out) == (1, True)


@pytest.mark.slow
def test_a_stored_study_takes_the_new_trials_of_a_later_sweep(train):
    stored = ("hydra.sweeper.storage=sqlite:///study.db", "hydra.sweeper.study_name=pay")
    args = (*STUDY, *stored, "hydra.sweeper.sampler.seed=1", "+env.kwargs.pay=interval(0,9)")
    for folder in ("first", "second"):
        sweep = train(*args, "hydra.sweeper.n_trials=1", "hydra.sweeper.direction=minimize", folder=folder)
        assert sweep.status == 0, sweep.err
    trials = optuna.load_study(study_name="pay", storage="sqlite:///study.db").trials
    pays = [trial.params["+env.kwargs.pay"] for trial in trials]
    assert len(set(pays)) == 2
    assert [trial.value for trial in trials] == pytest.approx([3 * (pay + 2) for pay in pays])
    assert best(sweep)[0] == {"+env.kwargs.pay": min(pays)}
    assert "was made to minimize" in train(*args, folder="third").err


def stop_the_second_trial(config, trial):
    trial.suggest_categorical("algo.mishap", ["SIGTERM"])
    trial.suggest_int("algo.mishap_at", *[10 if trial.number == 1 else 0] * 2)


@pytest.mark.parametrize("storage", ["null", "sqlite:///study.db"])
@pytest.mark.slow
def test_a_requeued_study_resumes_its_trial_and_makes_up_the_number(command, tmp_path, monkeypatch, storage):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    args = [*STUDY, "logger=none", "+env.kwargs.pay=interval(0,9)", "hydra.sweeper.n_trials=3"]
    args += [f"hydra.sweeper.storage={storage}", f"hydra.sweeper.n_jobs={1 if storage == 'null' else 2}"]
    args += [f"hydra.sweeper.custom_search_space={__name__}.stop_the_second_trial"]
    assert command(*args).status == 143
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    [folder] = (tmp_path / "outputs").iterdir()
    sweep = command(*args, folder=folder)
    assert (sweep.status, "3 of 3 jobs finished" in sweep.out) == (0, True), sweep.err
    assert "Resuming at frame 10" in sweep.job(1).log
    pay = max(sweep.job(number).config["env"]["kwargs"]["pay"] for number in range(3))
    assert best(sweep)[1] == pytest.approx(3 * (pay + 2))


@pytest.mark.parametrize("sampler", ["tpe", "motpe", "random", "cmaes", "nsgaii"])
@pytest.mark.slow
def test_each_sampler_searches_a_space_in_the_older_form(train, sampler):
    space = "{algo.peak:{type:int,low:4,high:8,step:4},seed:{type:int,low:1,high:9,log:true}}"
    args = (f"hydra/sweeper/sampler={sampler}", f"+hydra.sweeper.search_space={space}")
    params, value = best(train(*STUDY, *args, "hydra.sweeper.n_trials=2"))
    assert (params["algo.peak"] in (4, 8), "seed" in params, value) == (True, False, 9)


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        ("hydra.sweeper.direction=up", "maximize, minimize"),
        ("+hydra.sweeper.nonsense=1", "unknown key hydra.sweeper.nonsense"),
        ("+hydra.sweeper.sampler.nonsense=1", "nonsense"),
        ("hydra.sweeper.n_jobs=0", "1 or more"),
        ("hydra.sweeper.storage=study.db", "sqlite:///study.db"),
        ("hydra.sweeper.storage=sqlite:///no/study.db", "a folder that exists"),
        ("algo.peak=tag(log,interval(0,1))", "cannot search algo.peak"),
        ("algo.peak=interval(0,1) hydra/sweeper/sampler=grid", "list the values"),
        ("algo.peek=1,2", "did you mean algo.peak?"),
        ("seed=-1,-2 hydra.sweeper.max_failure_rate=0.5", "2 of 2 trials failed"),
        ("eval.episodes=0 hydra.sweeper.n_trials=1", "No trial has an evaluation return"),
    ],
)
@pytest.mark.slow
def test_a_study_that_cannot_work_says_why(train, args, advice):
    sweep = train(*STUDY, *args.split())
    assert (sweep.status, advice in sweep.err, "Traceback" in sweep.err) == (1, True, False), sweep.err


@pytest.mark.slow
def test_a_search_over_seeds_never_names_the_luckiest(train):
    seeds = (*STUDY, "seed=0,1,5", "+env.kwargs.pay=${seed}")
    grid = train(*seeds, "hydra/sweeper/sampler=grid", folder="grid")
    assert (best(grid), "lucky" in grid.err) == (({}, 3 * (2 + 2)), False)
    sampled = train(*seeds, "hydra.sweeper.n_trials=1")
    assert (best(sampled)[0], "lucky one. Use" in sampled.err) == ({}, True)


def test_a_study_searches_the_options_that_a_glob_matches(train):
    args = ("-m", DIAL[0], "env=gym", "algo=glob(dia*)", "total_frames=20", "hydra.sweeper.n_trials=1")
    assert best(train(*args, "hydra/sweeper=optuna")) == ({"algo": "dial"}, 9)


def test_a_plain_sweep_refuses_an_unknown_key_of_its_sweeper(train):
    sweep = train("-m", *DIAL, "seed=0,1", "+hydra.sweeper.nonsense=1")
    assert (sweep.status, "nonsense" in sweep.err, "Traceback" in sweep.err) == (1, True, False)
