"""cosmos-framework's job files mean what they mean there."""

import json
import threading
import time
from functools import partial
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from PIL import Image

from omni_pipelines import JobFileError, load_jobs, read_metadata, render_batch
from omni_pipelines.apps.cli import main
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.modes import request_class
from omni_pipelines.spec.resolve import resolve
from tests.helpers.media import read_clip, smooth_frames, write_clip

pytestmark = pytest.mark.filterwarnings("ignore:.*(has no effect|negative_prompt.json)")
ROBOT = {"domain_name": "umi", "vision_path": "clip.mp4", "action_path": "moves.json"}
VIDEO_DEFAULTS = {
    **{"num_steps": 35, "guidance": 6.0, "shift": 10.0, "sigma_max": 80.0, "normalize_cfg": False},
    **{"autoregressive": False, "negative_prompt": None, "negative_prompt_file": "neg_prompts.json"},
    "duration_template": "The video is {duration:.1f} seconds long and is of {fps:.0f} FPS.",
    "resolution_template": "This video is of {height}x{width} resolution.",
    **{"negative_metadata_mode": "none", "negative_prompt_keep_metadata": True, "aspect_ratio": "16,9", "fps": 24},
    **{"num_frames": 189, "video_save_quality": 10, "image_save_quality": 95, "enable_sound": False},
    **{"domain_name": "", "image_size": 256, "action_chunk_size": 16},
}


@pytest.fixture
def job(tmp_path):
    """Loads one job, in a folder with an image, a portrait video of 10 fps, four actions and a defaults file."""
    Image.new("RGB", (32, 32), "red").save(tmp_path / "start.jfif", "JPEG")
    write_clip(tmp_path / "clip.mp4", smooth_frames(9, 64, 48), 10)
    (tmp_path / "moves.json").write_text(json.dumps([[0.1] * 10] * 4))
    (tmp_path / "defaults.json").write_text(json.dumps(VIDEO_DEFAULTS))

    def load(allow_urls=False, **keys):
        (tmp_path / "job.json").write_text(json.dumps({"prompt": "a", "seed": 0, "name": "a"} | keys))
        (loaded,) = load_jobs(tmp_path / "job.json", allow_urls=allow_urls)
        return loaded

    return load


def settings_of(job):
    return {name: value for name, value in job.arguments.items() if name not in ("prompt", "seed")}


@pytest.mark.parametrize(("theirs", "ours"), [("inverse_dynamics", "inverse_dynamics"), ("wam", "policy")])
def test_a_mode_that_predicts_actions_ignores_their_file_and_the_resolution(job, theirs, ours):
    with pytest.warns(UserWarning, match="`actions` has no effect"):
        arguments = job(**ROBOT, model_mode=theirs, resolution="720").arguments
    assert (arguments["mode"], arguments["fps"], arguments.get("chunk_size", 16)) == (ours, 24, 16)
    assert arguments.keys().isdisjoint(("actions", "resolution_tier"))


def test_without_a_model_mode(job, tmp_path):
    assert job(resolution="480", num_steps=3).pipeline == job(aspect_ratio="1,1").pipeline == "video"
    assert job(resolution=480).pipeline == job(num_steps=3, pipeline="image").pipeline == "image"
    with pytest.raises(JobFileError, match="could mean an image or"):
        job(num_steps=3)
    assert job(resolution="480", num_steps=3, num_frames=1).arguments["width"] == 640
    assert job().pipeline == job(resolution="480", steps=3).pipeline == "image"  # `steps` is our word.
    assert "image" in job(vision_path="start.jfif").arguments


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_mode": "reasoner", "max_new_tokens": 9}, "reasoner"),
        ({"depth": {"control_path": "clip.mp4"}, "frames": 5}, "`frames` has no effect"),
        ({"model_mode": "audio_image2video"}, "needs a `sound_path`"),
        ({"vision_path": "clip.mp4", "num_frames": 1}, "edits an image, but `vision_path` is a video"),
        ({"model_mode": "text2video", "duration_template": "{duration}"}, "`duration_template` can only be"),
        ({"model_mode": "wam", **ROBOT, "domain_name": "libero"}, "7 or 10 or 13 numbers"),
    ],
)
def test_what_cannot_run_as_it_does_there_is_named(job, keys, named):
    with pytest.raises(JobFileError, match=named):
        job(**keys)


@pytest.mark.parametrize(("checkpoint", "size"), [(Checkpoint(), (1104, 832)), (Checkpoint(is_edge=True), (736, 544))])
def test_without_a_resolution_the_tier_is_the_checkpoints(job, checkpoint, size):
    loaded = job(model_mode="text2video", aspect_ratio="4,3")
    request = resolve(request_class("video"), loaded.arguments, checkpoint)
    assert (request.width, request.height) == size


def test_a_defaults_file_like_their_own(job):
    clip = settings_of(job(model_mode="text2video", defaults_file="defaults.json", guidance=2))
    assert clip == {
        **{"num_inference_steps": 35, "guidance_scale": 2, "flow_shift": 10, "aspect_ratio": "16,9"},
        **{"fps": 24, "num_frames": 189, "enable_sound": False},
    }
    transfer = settings_of(job(defaults_file="defaults.json", wsm={"control_path": "clip.mp4"}))
    assert transfer.keys() == {"num_inference_steps", "controls", "fps", "max_frames"} and transfer["fps"] == 10
    assert job(**ROBOT, model_mode="forward_dynamics", defaults_file="defaults.json").arguments["chunk_size"] == 16


def test_the_upsampler_has_a_seed_of_its_own(job):
    upsampled = {"model_mode": "text2image", "prompt_upsampling": True}
    assert job(**upsampled).arguments["upsample_seed"] == 3407
    assert job(**upsampled, prompt_upsampler_seed=5).arguments["upsample_seed"] == 5


def test_an_edit_ignores_upsampling_and_gets_no_seed_for_it(job):
    edit = job(model_mode="image2image", vision_path="start.jfif", prompt_upsampling=True)
    assert edit.arguments.keys().isdisjoint(("upsample", "upsample_seed"))


@pytest.mark.parametrize(
    ("keys", "frames", "width", "height", "fps"),
    [
        ({"num_frames": 5, "aspect_ratio": "16,9"}, 9, 256, 320, 24),
        ({"vision_path": "clip.mp4", "fps": 30, "max_frames": 5}, 5, 320, 192, 10),
    ],
)
def test_a_transfers_length_shape_and_rate(job, ours, tmp_path, keys, frames, width, height, fps):
    small = {"resolution": "256", "num_steps": 1, "num_video_frames_per_chunk": 9, "emphasize_control_in_prompt": False}
    (path,) = render_batch(
        job(depth={"control_path": "clip.mp4"}, **small, **keys), tmp_path / "out", ours("nano")
    ).rendered
    assert read_clip(path).shape == (frames, height, width, 3)
    assert read_metadata(path)["settings"]["fps"] == fps


def test_a_domain_whose_width_comes_from_the_actions(job, ours, tmp_path):
    loaded = job(**ROBOT | {"domain_name": "libero"}, model_mode="forward_dynamics", action_chunk_size=4, num_steps=1)
    assert render_batch(loaded, tmp_path / "out", ours("nano")).rendered


@pytest.fixture
def address(job, tmp_path, monkeypatch):
    """A server on loopback that has the image, whole, cut short or slowly."""
    in_tmp_path = partial(huggingface_hub.cached_assets_path, assets_dir=tmp_path / "assets")
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", in_tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    data = (tmp_path / "start.jfif").read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if self.path == "/gone" else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            for byte in data[:12] if self.path == "/slow" else ():
                self.wfile.write(bytes([byte]))
                time.sleep(0.2)
            self.wfile.write(data[:100] if self.path in ("/cut", "/slow") else data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_url_is_fetched_only_if_that_is_allowed(job, address, tmp_path, capsys):
    with pytest.raises(JobFileError, match="is a URL"):
        job(vision_path=f"{address}/a%20b.png?raw=1")
    assert main(["batch", str(tmp_path / "job.json"), "--dry-run"]) == 1
    assert "--allow-urls" in capsys.readouterr().err
    assert not list(tmp_path.glob("assets/**/*.png"))
    assert main(["batch", str(tmp_path / "job.json"), "--dry-run", "--allow-urls"]) == 0
    (fetched,) = tmp_path.glob("assets/**/a b.png")
    assert json.loads(capsys.readouterr().out)["image"] == str(fetched)
    assert fetched.read_bytes() == (tmp_path / "start.jfif").read_bytes()


@pytest.mark.parametrize(
    ("path", "limits", "message"),
    [
        ("gone", {}, "404"),
        ("cut", {}, "bytes early"),
        ("large", {"OMNI_MAX_DOWNLOAD_BYTES": "100"}, "bytes in a download"),
        ("slow", {"OMNI_MAX_DOWNLOAD_SECONDS": "1"}, "seconds for a download"),
    ],
)
def test_a_download_that_fails_leaves_nothing(job, address, tmp_path, monkeypatch, path, limits, message):
    for name, value in limits.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(JobFileError, match=message):
        job(allow_urls=True, vision_path=f"{address}/{path}")
    assert not [path for path in tmp_path.glob("assets/**/*") if path.is_file()]


@pytest.mark.parametrize(
    ("keys", "earlier"),
    [
        ({"model_mode": "text2video", "aspect_ratio": "1,1"}, {"height": 960, "width": 960}),
        (
            {"depth": {"control_path": "clip.mp4"}, "resolution": "256", "num_frames": 5},
            {"height": 192, "width": 320, "num_frames": 5},
        ),
    ],
)
def test_a_folder_that_the_first_release_made_of_these_jobs_resumes(job, tmp_path, keys, earlier):
    """`earlier` is how that release read the job's size and length. The key is made as it made it."""
    arguments, mode = {"prompt": "a", "seed": 0, **earlier}, job(**keys).pipeline
    if mode == "transfer":
        arguments["controls"] = {"depth": sha256((tmp_path / "clip.mp4").read_bytes()).hexdigest()}
    keyed = [{"model": "mini", "cache": None, "metadata": True}, mode, arguments]
    key = sha256(json.dumps(keyed, sort_keys=True).encode()).hexdigest()[:32]
    entry = {"omni_batch": 1, "file": "a.mp4", "status": "done", "key": key, "bytes": {"a.mp4": 3}}
    (tmp_path / "manifest.jsonl").write_text(json.dumps(entry | {"settings": arguments | {"fps": 24.0}}))
    (tmp_path / "a.mp4").write_text("mp4")
    assert render_batch(job(**keys), tmp_path).skipped == [tmp_path / "a.mp4"]
