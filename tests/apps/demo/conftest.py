import pytest

from tests.helpers.checkpoints import load


@pytest.fixture(scope="package")
def mini():
    return load("mini")


@pytest.fixture(scope="package", autouse=True)
def cache_folder(tmp_path_factory):
    """Where Gradio keeps uploads and results. No test can open a real tunnel."""
    folder = tmp_path_factory.mktemp("gradio")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMNI_AUTH", raising=False)
        patch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
        patch.setenv("GRADIO_TEMP_DIR", str(folder))
        patch.setattr("gradio.networking.setup_tunnel", lambda **_: pytest.fail("A tunnel was asked for."))
        yield folder
