import gc
import sys
import weakref

from collectors.runtime.imports import import_for_good


def test_what_an_import_keeps_does_not_keep_its_callers_objects(tmp_path, monkeypatch):
    """Or a sweep would hold its first job's replay to the end."""
    (tmp_path / "keeper.py").write_text("try:\n    1 / 0\nexcept Exception as error:\n    kept = error\n")
    monkeypatch.syspath_prepend(tmp_path)

    def job():
        replay = set()
        import_for_good("keeper")
        return weakref.ref(replay)

    try:
        assert job()() is None
    finally:
        gc.unfreeze()
        del sys.modules["keeper"]
