import gc
import shutil
import signal
from functools import cache

import diffusers
import pytest

from omni_models.loading.files import BUILTIN
from omni_pipelines import Cosmos3ImagePipeline
from tests.helpers.checkpoints import quiet, write_checkpoint
from tests.helpers.llms import SEEING, SEEING_HYBRIDS, write_llm
from tests.helpers.seeing import write_seeing_cosmos3


def pytest_sessionstart():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would ignore Ctrl-C.


def pytest_collection_finish():
    gc.freeze()  # the imported libraries, which every full collection would walk


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @cache
    def folder(family):
        return BUILTIN / "mini" if family == "mini" else write_checkpoint(tmp_path_factory.mktemp("model"), family)

    return folder


@pytest.fixture(scope="session")
def ours(folder_of):
    """A shared pipeline of a family. A test that changes one takes `pipe` instead."""

    @cache
    def load(family, kind=Cosmos3ImagePipeline):
        pipeline = quiet(kind.from_pretrained(folder_of(family)))
        pipeline.sessions.limit(max_bytes=0)  # so that no test depends on those before it
        return pipeline

    return load


@pytest.fixture(scope="session")
def stock(folder_of):
    return cache(lambda family: quiet(diffusers.Cosmos3OmniPipeline.from_pretrained(folder_of(family))))


@pytest.fixture(scope="session")
def llm_folder(tmp_path_factory):
    return cache(lambda family, **changes: write_llm(tmp_path_factory.mktemp("llm"), family, **changes))


@pytest.fixture(scope="session")
def seeing_folder(llm_folder, folder_of, tmp_path_factory):
    @cache
    def folder(family):
        if family in SEEING | SEEING_HYBRIDS:
            return llm_folder(family)
        return write_seeing_cosmos3(folder_of(family), tmp_path_factory.mktemp("seeing") / family, family)

    return folder


@pytest.fixture
def pipe(folder_of):
    return quiet(Cosmos3ImagePipeline.from_pretrained(folder_of("nano")))


@pytest.fixture
def folder(folder_of, tmp_path):
    """A copy of the Nano-shaped checkpoint to damage."""
    return shutil.copytree(folder_of("nano"), tmp_path / "copy")
