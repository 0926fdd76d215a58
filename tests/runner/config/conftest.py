import pytest
import yaml


@pytest.fixture
def compose(command):
    def run(*args):
        shown = command(*args, "--cfg", "job")
        assert shown.status == 0, shown.err
        return yaml.safe_load(shown.out)

    return run


@pytest.fixture
def own(tmp_path):
    def write(name, content):
        path = tmp_path / "mine" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--config-dir={tmp_path / 'mine'}"

    return write
