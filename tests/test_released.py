from pathlib import Path

import pytest

LINES = (Path(__file__).parent / "released_names.txt").read_text().splitlines()[1:]


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split()[0])
def test_a_released_name_can_be_imported_from_where_it_was(line):
    path, *methods = line.split()
    module, name = path.split(":")
    found = getattr(__import__(module, fromlist=[name]), name)
    assert [method for method in methods if not hasattr(found, method)] == []
