import pytest

from omni_pipelines import render_batch


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # `load_dataset` would report its use.


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(ours, out):
    def rendered_names(jobs, model=None, **options):
        report = render_batch(jobs, out, model or ours("nano"), progress=False, **options)
        return "".join(path.stem for path in report.rendered)

    return rendered_names


@pytest.fixture
def nano(ours):
    return ours("nano")
