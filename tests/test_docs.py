"""The manual's examples run, each page's in order, its links lead somewhere, and its reference is current."""

import io
import re
import shutil
from contextlib import ExitStack, chdir
from pathlib import Path

import gradio as gr
import pytest

import docgen
from omni_pipelines.spec.recipes import RECIPES
from omni_pipelines.spec.tiers import LANDSCAPE
from tests.helpers import manual

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
WRITTEN_BY_HAND = [page for page in PAGES if not page.read_text().startswith(docgen.NOTICE)]
WITH_EXAMPLES = [page for page in WRITTEN_BY_HAND if re.search(r"^(```python|omni )", page.read_text(), re.M)]


@pytest.fixture(scope="module")
def named_files(folder_of, llm_folder, tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("manual")):
        manual.write_models(folder_of("nano"), llm_folder("llama"), llm_folder("qwen3-vl"))
        manual.write_world_models(folder_of("bimanual"), folder_of("sim-transfer"))
        manual.write_inputs()
        return Path.cwd()


@pytest.fixture
def reader(named_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(named_files, tmp_path, dirs_exist_ok=True))

    # A checkpoint has no defaults of its own for transfer and actions.
    monkeypatch.setitem(LANDSCAPE, 720, ((64, 64), (48, 64), (48, 80)))
    defaults = RECIPES["nvidia"].defaults
    monkeypatch.setitem(defaults["transfer"], "num_video_frames_per_chunk", 5)
    for mode in ("transfer", "action"):
        monkeypatch.setitem(defaults[mode], "num_inference_steps", 2)

    monkeypatch.setattr("omni_pipelines.apps.comfyui.install.find_spec", lambda name: "as in ComfyUI's Python")
    monkeypatch.setattr("sys.stdin", io.StringIO("Name a planet."))
    monkeypatch.setattr(gr.Blocks, "block_thread", gr.Blocks.close)
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    with ExitStack() as stack:
        yield manual.Reader(stack)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run_and_write_the_files_that_they_name(page, reader):
    if page.name != "README.md":  # which runs on the built-in one
        manual.write_quick_mini(Path("mini"), image_steps=11)  # An example stops after the tenth.
    reader.follow(page)
    code = "".join(text for _, text in manual.blocks_of(page))
    for name in re.findall(r'(?: -o |\.save\("|save_to=")([\w./-]+)', code):
        assert list(Path().glob(f"{Path(name).with_suffix('')}*")), name


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", ROOT / "models/mini/README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_generated_reference_is_current():
    stale = [path.name for path, text in docgen.reference_pages().items() if path.read_text() != text]
    assert not stale, "Run `make docs`, and commit the pages that it rewrites."


def test_the_index_links_to_every_page():
    index = ROOT / "docs/index.md"
    linked = {index.parent / path for path in re.findall(r"\]\(([^)#]*)", index.read_text())}
    assert set(ROOT.glob("docs/**/*.md")) - linked == {index}


def test_the_guides_stay_short():
    guides = [page for page in ROOT.glob("docs/*.md") if page.stem not in ("architecture", "performance", "gpu")]
    assert sum(len(page.read_text().split()) for page in guides) <= 12_000
