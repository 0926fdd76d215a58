import json

import numpy as np
import pytest

from runner.tracking.interface import RunInfo
from runner.tracking.metrics_file import MetricsFile, read_metrics


def open_file(folder, start_frames=0):
    return MetricsFile(RunInfo(folder, "run", None, {}, 1000, start_frames))


def strictly_parsed(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def test_each_row_is_on_disk_at_once_as_strict_json(tmp_path):
    row = {
        "frames": np.int64(8),
        "a": np.float32(0.5),
        "b": np.nan,
        "c": -np.inf,
        "v": tmp_path / "v" / "1.mp4",
    }
    open_file(tmp_path).log(row)
    (written,) = strictly_parsed(tmp_path)
    assert written == {"frames": 8, "a": 0.5, "b": None, "c": None, "v": "v/1.mp4"}
    assert type(written["frames"]) is int


@pytest.mark.parametrize("tail", [b"", b'{"frames": 2', b"\0\0\0", b'{"frames": 200, "x": "\xe2\x82'])
@pytest.mark.parametrize(("start_frames", "kept"), [(0, []), (100, [0, 100, 100]), (150, [0, 100, 100, 150])])
def test_a_resume_drops_later_rows_and_a_torn_line(tmp_path, tail, start_frames, kept):
    killed = open_file(tmp_path)
    for frames in (0, 100, 100, 150):
        killed.log({"frames": frames})
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    open_file(tmp_path, start_frames).log({"frames": 160})
    assert [row["frames"] for row in strictly_parsed(tmp_path)] == [*kept, 160]


def test_a_file_saved_by_an_editor_reads_like_a_clean_one(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(b'\xef\xbb\xbf{"frames": 1}\r\n\r\n{"frames": 2}')
    assert read_metrics(tmp_path) == [{"frames": 1}, {"frames": 2}]
