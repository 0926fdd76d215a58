import pytest

from runner.report.aggregate import aggregate
from runner.report.appearance import Appearance
from runner.report.comparison import compare
from runner.report.latex import latex_tables
from runner.report.methods import by_name, named_in_order
from runner.report.outline import outline
from runner.report.runs import read_runs
from tests.runner.report.run_folders import write_run
from tests.runner.report.test_published import matched, publish

BLUE, ORANGE, GREEN = ("#2563eb", "solid"), ("#ea7317", "dashed"), ("#0f9d76", "dotdash")


def write(sweep, scores, env="A", seed=0):
    for algo, score in scores.items():
        write_run(sweep, {"algo": algo, "env.id": env, "seed": seed}, score)
    return compare("", read_runs(sweep))


def lines(comparison, order=None):
    appearance = Appearance(comparison, aggregate(comparison, order=order))
    return [[(x.label, x.look) for x in appearance.lines(ranking)] for ranking in comparison.rankings]


def test_methods_keep_their_looks_when_more_seeds_change_the_ranking(tmp_path):
    before = write(tmp_path, {"sac": 2, "ppo": 1})
    after = write(tmp_path, {"sac": 2, "ppo": 9}, seed=1)
    assert [x.rankings[0].groups[0].label for x in (before, after)] == ["sac", "ppo"]
    assert lines(before) == lines(after) == [[("ppo", BLUE), ("sac", ORANGE)]]


def test_a_method_keeps_its_look_on_a_task_that_another_lacks(tmp_path):
    write(tmp_path, {"ppo": 1, "sac": 2})
    assert lines(write(tmp_path, {"sac": 2}, env="B"))[1] == [("sac", ORANGE)]


def test_the_given_order_comes_first_in_the_figures_the_table_and_wandb(tmp_path):
    comparison = write(tmp_path, {"a2c": 3, "ppo": 2, "sac": 1})
    assert lines(comparison, "sac") == [[("sac", BLUE), ("a2c", ORANGE), ("ppo", GREEN)]]
    across = aggregate(comparison, order="sac")
    assert r" & sac & a2c & ppo \\" in latex_tables(comparison, across)["table.tex"]
    run_sets = [(x.name, (x.colour, x.line)) for x in outline(comparison, across)[0].run_sets]
    assert run_sets == [("3. sac", BLUE), ("1. a2c", ORANGE), ("2. ppo", GREEN)]


def test_a_published_method_is_dotted_and_can_be_ordered_too(tmp_path):
    write(tmp_path, {"sac": 1})
    comparison = matched(tmp_path, publish(tmp_path / "sac.csv", ["A"]))
    assert lines(comparison, "sac") == [[("sac", BLUE), ("sac (published)", (ORANGE[0], "dotted"))]]
    assert lines(comparison, "sac (published)") == [
        [("sac (published)", (BLUE[0], "dotted")), ("sac", ORANGE)]
    ]


def test_with_more_methods_than_colours_the_ranking_still_changes_no_look(tmp_path):
    [rising], [falling] = (
        lines(write(tmp_path / str(sign), {f"m{i}": sign * i for i in range(12)})) for sign in (1, -1)
    )
    assert [label for label, _ in rising] == [f"m{i}" for i in range(2, 12)]
    assert rising[:8] == falling[2:]
    assert len(set(dict(rising + falling).values())) == 12


def test_a_large_search_draws_the_named_and_the_best_each_with_a_look_of_its_own(tmp_path):
    [drawn] = lines(write(tmp_path, {f"m{i}": abs(i - 22) for i in range(46)}), "m22")
    assert drawn[0] == ("m22", BLUE)
    assert {"m0", "m45"} <= dict(drawn).keys()
    assert len({look for _, look in drawn}) == 10


def test_names_are_sorted_by_their_numbers():
    assert by_name(["n=10", "n=2", "B", "a", "n=1e-05"]) == ["a", "B", "n=1e-05", "n=2", "n=10"]


def test_a_name_in_the_order_may_hold_commas():
    names = ["hidden=[64, 64]", "ppo", "xqc (published)"]
    assert named_in_order("xqc, hidden=[64, 64],ppo", names) == [names[2], *names[:2]]


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("ppo,sca", "'sca', which is no method; the methods are 'ppo', 'sac'"),
        ("ppo,ppo", "twice"),
        ("", "no method"),
    ],
)
def test_a_bad_order_is_refused(order, message):
    with pytest.raises(ValueError, match=message):
        named_in_order(order, ["sac", "ppo"])
