import shlex

import optuna
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage

from runner.report.comparison import compare
from runner.report.runs import read_runs
from tests.runner.runs import DIAL, Run, start

# Two updates, so that the return is 3 * (pay + 2).
STUDY = ("-m", *DIAL, "hydra/sweeper=optuna", "total_frames=20")


def best(sweep):
    results = yaml.safe_load((sweep.folder / "optimization_results.yaml").read_text())
    return results["best_params"], results["best_value"]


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


@pytest.mark.parametrize(("storage", "together", "seeds"), [("null", 1, 2), ("sqlite:///study.db", 2, 1)])
@pytest.mark.slow
def test_a_requeued_study_resumes_its_trial_and_makes_up_the_number(
    command, tmp_path, monkeypatch, storage, together, seeds
):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    args = [*STUDY, "logger=none", "+env.kwargs.pay=interval(0,9)", "hydra.sweeper.n_trials=3"]
    args += [f"hydra.sweeper.storage={storage}", f"hydra.sweeper.n_jobs={together}", f"seed=range({seeds})"]
    args += [f"hydra.sweeper.custom_search_space={__name__}.stop_the_second_trial"]
    for restarts in range(1, seeds + 1):
        assert command(*args).status == 143
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
    [folder] = (tmp_path / "outputs").iterdir()
    sweep, jobs = command(*args, folder=folder), 3 * seeds
    assert (sweep.status, f"{jobs} of {jobs} jobs finished" in sweep.out) == (0, True), sweep.err
    assert all("Resuming at frame 10" in sweep.job(seeds + seed).log for seed in range(seeds))
    pay = max(sweep.job(number).config["env"]["kwargs"]["pay"] for number in range(jobs))
    assert best(sweep)[1] == pytest.approx(3 * (pay + 2))


@pytest.mark.parametrize("sampler", ["tpe", "motpe", "random", "cmaes", "nsgaii"])
@pytest.mark.slow
def test_each_sampler_searches_a_space_in_the_older_form(train, sampler):
    space = "{algo.peak:{type:int,low:4,high:8,step:4},seed:{type:int,low:1,high:9,log:true}}"
    args = (f"hydra/sweeper/sampler={sampler}", f"+hydra.sweeper.search_space={space}")
    params, value = best(train(*STUDY, *args, f"hydra.sweeper.n_trials={2 if sampler == 'cmaes' else 1}"))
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
        ("total_frames=-1,-2 hydra.sweeper.max_failure_rate=0.5", "2 of 2 trials failed"),
        ("hydra.sweeper.pruner=mean", "one of median, null"),
        ("hydra.sweeper.pruner=median hydra.sweep.subdir=x", "leave out hydra.sweep.subdir"),
        ("eval.episodes=0 hydra.sweeper.n_trials=1", "No trial has an evaluation return"),
    ],
)
@pytest.mark.slow
def test_a_study_that_cannot_work_says_why(train, args, advice):
    sweep = train(*STUDY, *args.split())
    assert (sweep.status, advice in sweep.err, "Traceback" in sweep.err) == (1, True, False), sweep.err


@pytest.mark.slow
def test_a_trial_scores_the_mean_of_its_seeds_and_nothing_if_one_fails(train):
    # Seed 1 of the trial that pays 9 fails. Its other seed alone would win.
    table = "+hydra.job.env_set={PAY1_0:1,PAY1_1:4,PAY9_0:9,PAY9_1:inf}"
    pay = "+env.kwargs.pay='${oc.decode:${oc.env:PAY${algo.peak}_${seed}}}'"
    sweep = train(*STUDY, "hydra/sweeper/sampler=grid", "seed=0,1", "algo.peak=1,9", table, pay)
    assert best(sweep) == ({"algo.peak": 1}, 3 * (1 + 4) / 2)  # past its peak of 1, the dial is back at 0
    assert (sweep.status, "3 of 4 jobs finished" in sweep.out) == (1, True)


def pay_in_turn(config, trial):
    trial.suggest_int("+env.kwargs.pay", *[(5, 1, 7)[trial.number]] * 2)


# A trial with `pay` scores 3 * (pay + 1) at frame 10, and 3 * (pay + 3) in the end.
PRUNED = (*STUDY, "total_frames=30", "eval.every_frames=10", "hydra.sweeper.pruner=median")
PRUNED += ("hydra.sweeper.prune_after_trials=1", "hydra.sweeper.n_jobs=1")
PRUNED += (f"hydra.sweeper.custom_search_space={__name__}.pay_in_turn",)


@pytest.mark.slow
def test_a_poor_trial_is_pruned_and_the_best_runs_from_its_file(train, resume):
    sweep = train(*PRUNED, "seed=3,4", "hydra.sweeper.n_trials=3", "name='run${seed}'")
    assert (sweep.status, "4 of 5 jobs finished, and 1 pruned" in sweep.out) == (0, True), sweep.err
    assert best(sweep) == ({"+env.kwargs.pay": 7}, 3 * (7 + 3))
    pruned, spared = sweep.job(2), sweep.job(3)
    assert (pruned.summary["status"], pruned.summary["frames"], spared.files()) == ("pruned", 10, {})
    assert "its best return is 6, versus a median of 18" in pruned.log
    journal = JournalStorage(JournalFileBackend(str(sweep.folder / "optuna.journal")))
    states = [trial.state.name for trial in optuna.load_study(study_name=None, storage=journal).trials]
    assert states == ["COMPLETE", "PRUNED", "COMPLETE"]

    [advice] = [line for line in sweep.out.splitlines() if "best_trial" in line]
    *args, seeds, logger = shlex.split(advice)[4:]
    assert (seeds, logger) == ("seed=range(5,10)", "logger=none")
    again = train(*args, folder="again")  # without the folder that has algo=dial
    assert (again.summary["name"], again.summary["eval/return_mean"]) == ("run5", 30)

    assert resume(pruned).summary.items() >= {"status": "finished", "eval/return_mean": 3 * (1 + 3)}.items()
    assert compare("", read_runs(sweep.folder, again.folder)).varied == ["env.kwargs.pay"]


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
@pytest.mark.slow
def test_a_job_in_another_process_is_pruned(tmp_path, launcher):
    args = (f"hydra/launcher={launcher}", "hydra.sweeper.n_trials=2", "hydra.sweep.dir=.", "logger=none")
    process = start(*PRUNED, *args, *["hydra.launcher.n_jobs=2"] * (launcher == "joblib"), cwd=tmp_path)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert [Run(tmp_path).job(n).summary["status"] for n in (0, 1)] == ["finished", "pruned"]


def test_a_study_searches_the_options_that_a_glob_matches(train):
    args = ("-m", DIAL[0], "env=gym", "algo=glob(dia*)", "total_frames=20", "hydra.sweeper.n_trials=1")
    assert best(train(*args, "hydra/sweeper=optuna")) == ({"algo": "dial"}, 9)


def test_a_plain_sweep_refuses_an_unknown_key_of_its_sweeper(train):
    sweep = train("-m", *DIAL, "seed=0,1", "+hydra.sweeper.nonsense=1")
    assert (sweep.status, "nonsense" in sweep.err, "Traceback" in sweep.err) == (1, True, False)
