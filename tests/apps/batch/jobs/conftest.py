import pytest

from omni_pipelines import load_jobs


@pytest.fixture
def load(tmp_path):
    def load(name, content, **defaults):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_jobs(tmp_path / name, **defaults)

    return load
