"""Which files of a folder are trained on, how often, and with which caption."""

import json

import pandas as pd
import pytest
from PIL import Image

from omni_pipelines.apps.training.data_set import LatentsCache, read_data_set
from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.spec.checkpoint import Checkpoint
from tests.helpers.media import smooth_frames, write_clip


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def add_images(folder, *names, captioned=True):
    """Each has its name as its caption."""
    for name in names:
        (path := folder / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(path)
        if captioned:
            path.with_suffix(".txt").write_text(name)


def samples_in(data, **settings):
    return read_data_set(data, data.parent / "out", Checkpoint(spatial_stride=16), TrainingSettings(**settings))


def captions_in(data, **settings):
    return [sample.caption for sample in samples_in(data, **settings)]


def test_held_out_folders_are_left_out_and_counted_but_no_file_by_its_name(data, capsys):
    used = ["cats/cats_train/a", "misc/1_test/a", "misc/test tubes/a", "misc/test", "misc/val_1", "misc/valley/a"]
    held_out = ["cats/cats_test/a", "misc/Val2017/a", "misc/x/y/eval/z/a", "misc/testset/a", "misc/validation_images/a"]
    add_images(data, *used)
    add_images(data, *held_out, captioned=False)
    assert sorted(captions_in(data)) == sorted(used)
    said = capsys.readouterr().out
    assert "Found 6 examples, and left out 5" in said and "1 in the held-out folder misc/Val2017" in said


def test_a_held_out_folder_is_trained_on_only_if_it_is_the_data(data):
    add_images(data, "val/a")
    with pytest.raises(ValueError, match=r"no images or videos.*held-out folder val"):
        samples_in(data)
    assert captions_in(data / "val") == ["val/a"]


def test_an_index_cannot_bring_held_out_files_in(data):
    add_images(data, "a", "b", "c", "dev/d")
    (data / "metadata.csv").write_text("file_name,text,split\na.png,one,train\nb.png,two,test\ndev/d.png,four,\n")
    (data / "dev/metadata.jsonl").write_text('{"file_name": "../c.png", "text": "three"}')
    assert captions_in(data) == captions_in(data / "metadata.csv") == ["one"]


def test_links_are_followed_once_and_never_in_a_loop(data, tmp_path):
    add_images(tmp_path, "data/own/a", "data/test/b", "far/c", "unrelated/d")
    links = {"data/alias": "data/own", "data/leak": "data/test", "data/far": "far", "data/far again": "far"}
    for link, target in (links | {"far/back": "data", "data/own/up": "."}).items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert captions_in(data) == ["far/c", "data/own/a"]
    (data / "drive").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError, match="drive is a link"):
        samples_in(data)


def test_kohyas_repeats_count_but_dates_and_serial_numbers_do_not(data, capsys, monkeypatch):
    add_images(data, "img/4_sks dog/a", "img/2_dog/close/b", "2023_trip/c", "07_intro/d", "12_03/e")
    assert sorted(caption[-1] for caption in captions_in(data)) == list("aaaabbcde")
    assert "Found 5 examples (9 with their folders' repeats: 3 x 1 + 1 x 2 + 1 x 4)" in capsys.readouterr().out
    monkeypatch.setenv("OMNI_MAX_EXAMPLES", "8")
    with pytest.raises(ValueError, match="OMNI_MAX_EXAMPLES"):
        samples_in(data)


def test_folders_that_are_numbered_from_zero_are_refused(data):
    add_images(data, "0_cat/a", "1_dog/b", "2_owl/c")
    with pytest.raises(ValueError, match="0_cat means no repeats"):
        samples_in(data)


def test_captions_in_any_case(data):
    add_images(data, "a", "b", "IMG_c", "d", "training", captioned=False)
    names = ["img_c.txt", "a.Txt", "b.png.CAPTION"]
    for name in names:
        (data / name).write_text(name)
    (data / "d.JSON").write_text('{"caption": "row"}')
    (data / "training.json").write_text('{"text": "no run"}')
    assert captions_in(data) == captions_in(data.parent) == [*names, "row", "no run"]


def test_the_content_tells_a_video_from_other_files(data, capsys):
    add_images(data, "a")
    write_clip(data / "b.mp4", smooth_frames(5))
    (data / "b.mp4").rename(data / "b.cam")
    for name in ("b.txt", "a.npz", "LICENSE", "LICENSE.txt", "README.md"):
        (data / name).write_text("words")
    for settings in ({}, {"instance_prompt": "one"}):
        assert [(x.path.name, x.frames) for x in samples_in(data, **settings)] == [("a.png", None), ("b.cam", range(5))]
    assert "left out 1" in capsys.readouterr().out


def test_files_beside_an_index(data, capsys):
    add_images(data, "listed", "new/added")
    add_images(data, "banner", captioned=False)
    (data / "Metadata.CSV").write_text("file_name,text\nlisted.png,from the index\n")
    assert captions_in(data) == ["from the index", "new/added"]
    assert "1 with no caption and not in the index" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"banner\.png is not in"):
        samples_in(data, instance_prompt="one")


def test_a_second_index_adds_no_example_and_may_not_contradict_the_first(data):
    add_images(data, "sub/a", captioned=False)
    (data / "metadata.csv").write_text("file_name,text\nsub/a.png,one\nsub/a.png,two\n")
    (data / "sub/metadata.jsonl").write_text('{"file_name": "./a.png", "text": "two"}')
    assert captions_in(data) == ["one", "two"]
    (data / "sub/metadata.jsonl").write_text('{"file_name": "a.png", "text": "corrected"}')
    with pytest.raises(ValueError, match=r"line 1: .*metadata\.csv has another caption for a\.png"):
        samples_in(data)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.tsv", b'fileName\tCaption\na.png\t"red", it says\n'),
        ("metadata.csv", b'Captions by file_name\n\n|FILE-NAME|prompt\n0|a.png|"""red"", it says"\n'),
        ("metadata.jsonl", b'```json\n{"File name": "a.png", "text": "\\"red\\", it says"}\n```'),
        ("metadata.parquet", pd.DataFrame({"file_name": ["a.png"], "text": ['"red", it says']}).to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_index_is_read_as_a_job_file_is(data, name, content):
    add_images(data, "a", captioned=False)
    (data / name).write_bytes(content)
    assert captions_in(data) == ['"red", it says']


def test_a_window_ends_with_its_video(data):
    def frames_of(start):
        window = {"start_frame": start, "end_frame": 500, "temporal_interval": 2, "caption": "a"}
        (data / "windows.jsonl").write_text(json.dumps({"vision_path": "a.mp4", "t2w_windows": [window]}))
        return list(samples_in(data / "windows.jsonl")[0].frames)

    write_clip(data / "a.mp4", smooth_frames(14, 16, 16))
    assert frames_of(3) == [3, 5, 7, 9, 11]
    with pytest.raises(ValueError, match="has 14 frames, but its window starts at frame 14"):
        frames_of(14)


def test_a_long_video_is_cut_only_if_that_is_asked_for(data, capsys):
    write_clip(data / "a.mp4", smooth_frames(1, 16, 16) * 190)
    with pytest.raises(ValueError, match="more than 189 frames"):
        samples_in(data, instance_prompt="a")
    assert samples_in(data, instance_prompt="a", max_frames=189)[0].frames == range(189)
    assert "`max_frames` cuts 1 to 189 frames" in capsys.readouterr().out


def test_latents_follow_the_whole_file(data, ours, tmp_path):
    image = Image.new("RGB", (1800, 1800))
    image.save(data / "a.bmp")
    (before,) = samples_in(data, instance_prompt="a", resolution=32)
    image.putpixel((900, 900), (1, 0, 0))
    image.save(data / "a.bmp")
    assert samples_in(data, instance_prompt="a", resolution=32)[0].pixels_key != before.pixels_key
    with pytest.raises(ValueError, match="has changed since the run began"):
        LatentsCache(ours("nano"), tmp_path / "latents").latents_of(before)


def test_what_a_batch_has_rejected_or_replaced_is_no_example(data):
    add_images(data, "a", "rejected/attempt-1/a", "kept/a-1", "mine/rejected/b", captioned=False)
    (data / "manifest.jsonl").touch()
    used = [sample.path.relative_to(data).as_posix() for sample in samples_in(data, instance_prompt="a cube")]
    assert used == ["a.png", "mine/rejected/b.png"]


def test_a_caption_column_is_not_ignored_for_an_instance_prompt(data):
    add_images(data, "a", captioned=False)
    (data / "metadata.csv").write_text("file_name,words\na.png,its own\n")
    for source in (data, data / "metadata.csv"):
        with pytest.raises(ValueError, match="`instance_prompt` or `caption_column`"):
            samples_in(source, instance_prompt="one", caption_column="words")
