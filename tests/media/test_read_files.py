"""Real files: orientation, colour, timing and damage. The expected pixels come from the standards."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from omni_pipelines import Cosmos3VideoPipeline, VideoOutput
from omni_pipelines.media import read_ffmpeg
from omni_pipelines.media.read import read_image, read_video, read_videos

QUARTERS = np.array([[(200, 40, 40), (40, 170, 60)], [(40, 60, 200), (220, 200, 50)]], np.uint8)
IMAGE = QUARTERS.repeat(24, 0).repeat(32, 1)


def assert_shows(frame, expected, levels=3):
    pixels = frame.permute(1, 2, 0).float().numpy()
    assert np.abs(pixels - np.asarray(expected)).mean() < levels


def flat(colour, height=48, width=64):
    return np.full((height, width, len(colour)), colour, np.uint8)


def numbered(count):
    """Frames whose brightness tells their number."""
    return [flat((8 * number,) * 3) for number in range(count)]


def numbers_of(frames):
    return [round(float(frame.float().mean()) / 8) for frame in frames]


def write(path, frames, codec="libx264", pix_fmt="yuv444p", starts=None, prepare=None, container=None, **options):
    """`starts` are in milliseconds, 100 apart if left out."""
    with av.open(path, "w", container, options={"movflags": "+faststart"}) as file:
        stream = file.add_stream(codec, rate=10, options=options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pix_fmt
        if starts:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = starts[index] if starts else 100 * index, Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def animate(path, frames, **options):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_videos_eight_orientations(tmp_path, turns, mirrored):
    """PyAV documents the matrix as a turn counter-clockwise, and then the mirror."""
    path = write(tmp_path / "a.mp4", [IMAGE], prepare=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored))
    turned = np.rot90(IMAGE, turns)
    assert_shows(read_image(path), turned[:, ::-1] if mirrored else turned)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_images_eight_orientations_whatever_its_suffix(tmp_path, orientation, kind):
    pillow_heif.register_heif_opener()
    image = Image.fromarray(IMAGE)
    exif = image.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / "a.mp4", kind, exif=exif.tobytes(), **{} if kind == "TIFF" else {"quality": 95})
    assert_shows(read_image(tmp_path / "a.mp4"), ImageOps.exif_transpose(image), 5)


def test_a_malformed_exif_tag_does_not_hide_the_orientation(tmp_path):
    tags = struct.pack("<HHII", 0x112, 3, 1, 3) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(IMAGE).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert_shows(read_image(tmp_path / "a.jpg"), IMAGE[::-1, ::-1], 5)


def test_a_tiled_heic_is_read_whole(tmp_path):
    large = IMAGE.repeat(8, 0).repeat(8, 1)
    pillow_heif.from_pillow(Image.fromarray(large)).save(tmp_path / "a.heic", quality=90, tile_size=128)
    assert b"grid" in (tmp_path / "a.heic").read_bytes()
    assert_shows(read_image(tmp_path / "a.heic"), large)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"), [("a.mov", "qtrle", "argb"), ("a.webm", "libvpx-vp9", "yuva420p")]
)
def test_a_videos_transparency_lies_on_white(tmp_path, name, codec, pix_fmt):
    clip = read_video(write(tmp_path / name, [flat((0, 0, 0, 51))] * 3, codec, pix_fmt))
    assert clip.length() == 3
    assert_shows(clip.last(1)[0], flat((204, 204, 204)))


@pytest.mark.parametrize(("height", "red", "blue"), [(720, 0.2126, 0.0722), (480, 0.299, 0.114)])
def test_an_untagged_video_takes_the_matrix_of_its_size(tmp_path, height, red, blue):
    r, g, b = colour = np.array([40, 200, 60]) / 255
    luma = red * r + (1 - red - blue) * g + blue * b
    values = [16 + 219 * luma, 128 + 112 * (b - luma) / (1 - blue), 128 + 112 * (r - luma) / (1 - red)]
    planes = b"".join(bytes([round(value)]) * height * 64 for value in values)
    (tmp_path / "a.y4m").write_bytes(f"YUV4MPEG2 W64 H{height} F10:1 C444\nFRAME\n".encode() + planes)
    assert_shows(read_image(tmp_path / "a.y4m"), 255 * colour, 1.5)


@pytest.mark.parametrize(("curve", "grey", "white"), [("smpte2084", 0.38, 0.58), ("arib-std-b67", 0.38, 0.75)])
def test_hdr_is_tone_mapped(tmp_path, curve, grey, white):
    """ITU-R BT.2408 gives these signals for a grey card of 26 nits and for white paper, which has 203."""
    tags = {"x264-params": f"colorprim=bt2020:colormatrix=bt2020nc:transfer={curve}", "crf": "0"}
    frames = [flat((round(255 * signal),) * 3) for signal in (grey, white, 1)]
    clip = read_video(write(tmp_path / "a.mp4", frames, pix_fmt="yuv420p10le", **tags))
    card, paper, highlight = (float(frame.mean()) for frame in clip.frames())
    assert card == pytest.approx(255 * (1.055 * (26 / 203) ** (1 / 2.4) - 0.055), abs=3)
    assert 225 < paper < highlight - 10 <= 245


def test_an_hdr_image_is_tone_mapped_as_a_video_is(tmp_path):
    tags = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9, "full_range_flag": 1}
    pillow_heif.from_pillow(Image.fromarray(flat((148,) * 3))).save(tmp_path / "a.heic", save_nclx_profile=True, **tags)
    assert 225 < read_image(tmp_path / "a.heic").mean() < 235


def test_an_icc_profile_is_applied(tmp_path):
    """The profile is sRGB's with its red and blue primaries swapped."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))
    for profile, expected in ((srgb, IMAGE), (swapped, IMAGE[..., ::-1])):
        Image.fromarray(IMAGE).save(tmp_path / "a.png", icc_profile=profile)
        assert_shows(read_image(tmp_path / "a.png"), expected, 1)


def test_32_bit_integers(tmp_path):
    for scale in (1, 257):
        Image.fromarray(IMAGE[..., 0].astype(np.int32) * scale).save(tmp_path / "a.tif")
        assert_shows(read_image(tmp_path / "a.tif"), IMAGE[..., :1], 0.01)
    Image.fromarray(IMAGE[..., 0].astype(np.int32) << 20).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match="32-bit"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.avif", "a.mp4", "a.mkv"])
def test_a_held_frame_is_repeated(tmp_path, name):
    if name in ("a.mp4", "a.mkv"):
        path = write(tmp_path / name, numbered(5), starts=[0, 100, 200, 700, 800], bf="0")
    else:
        path = animate(tmp_path / name, numbered(5), duration=[100, 100, 500, 100, 100], quality=100)
    clip = read_video(path)
    assert (clip.fps, clip.length()) == (pytest.approx(10), 9)
    assert numbers_of(clip.frames()) == [0, 1, 2, 2, 2, 2, 2, 3, 4]
    assert numbers_of(clip.last(4)) == [2, 2, 3, 4]


def test_jitter_repeats_no_frame_and_the_timestamps_give_the_rate(tmp_path):
    starts = [33 * number + 7 * number % 11 for number in range(23)]
    clip = read_video(write(tmp_path / "a.webm", numbered(23), "libvpx", "yuv420p", starts))
    assert clip.fps == pytest.approx(30.3, rel=0.01)
    assert numbers_of(clip.frames()) == list(range(23))


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".mp4"])
def test_our_own_files_give_their_rate_and_their_still_frames_back(tmp_path, suffix):
    order = [0, 4, 8, 8, 8, 12, 16, 20, 24]
    VideoOutput([[Image.fromarray(numbered(25)[number]) for number in order]], fps=24).save(tmp_path / f"a{suffix}")
    clip = read_video(tmp_path / f"a{suffix}")
    assert (clip.fps, numbers_of(clip.frames())) == (24, order)


def test_only_the_frames_that_are_needed_are_decoded(tmp_path, monkeypatch):
    path = write(tmp_path / "a.mp4", numbered(30) * 20, g="10")
    decoded, decode = [], read_ffmpeg.VideoFile._decoded

    def counting(*arguments):
        for frame in decode(*arguments):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(read_ffmpeg.VideoFile, "_decoded", counting)
    clip = read_video(path)
    assert numbers_of(clip.first(3) + clip.last(3)) == [0, 1, 2, 27, 28, 29]
    assert len(decoded) < 30


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.gif", "a.webp", "a.png", "a.avif"])
@pytest.mark.parametrize("kept", [0.02, 0.45, 0.7])
def test_a_file_that_was_cut_short_is_named(tmp_path, name, kept):
    noise = list(np.random.default_rng(0).integers(0, 255, (12, 48, 64, 3), np.uint8))
    is_video = name in ("a.mp4", "a.mkv", "a.avi", "a.ts")
    path = write(tmp_path / name, noise) if is_video else animate(tmp_path / name, noise, duration=100)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=rf"{name} .*(damaged|cut short)"):
        list(read_video(path).frames())


def test_a_gif_may_have_data_after_its_end_but_may_not_lack_it(tmp_path):
    path = animate(tmp_path / "a.gif", numbered(3), duration=100, comment="a;b")
    whole = path.read_bytes()
    path.write_bytes(whole + b"made with a tool")
    assert numbers_of(read_video(path).frames()) == [0, 1, 2]
    path.write_bytes(whole[: whole.rindex(b"!\xf9\x04")])  # before the last frame
    with pytest.raises(ValueError, match="cut short"):
        read_video(path).length()


def test_the_content_tells_images_from_videos(tmp_path):
    clip = write(tmp_path / "clip.gif", numbered(3), container="mp4")
    assert numbers_of(read_video(clip).frames()) == [0, 1, 2]
    stills = [tmp_path / "0.mp4", tmp_path / "1.webp"]
    for path, frame in zip(stills, numbered(2), strict=True):
        Image.fromarray(frame).save(path, "PNG")
    animation = animate(tmp_path / "a.png", numbered(3), duration=100)
    assert (len(read_videos(stills)), len(read_videos([animation, clip]))) == (1, 2)


def test_a_title_in_another_encoding_and_a_colon_in_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path,) = VideoOutput([[Image.fromarray(IMAGE)] * 2], settings=[{"prompt": "Cafe"}]).save("run-12:30/a.mp4")
    path.write_bytes(path.read_bytes().replace(b"Cafe", "Café".encode("cp1252")))
    assert read_video(path).length() == 2


def test_a_damaged_image_that_pillow_has_not_loaded_yet():
    whole = io.BytesIO()
    Image.fromarray(IMAGE).save(whole, "BMP")
    with pytest.raises(ValueError, match="`image` is damaged"):
        read_image(Image.open(io.BytesIO(whole.getvalue()[:-200])))


@pytest.mark.parametrize("output_type", ["pil", "np", "pt"])
def test_our_own_outputs_serve_as_inputs(ours, output_type):
    small = {"seed": 0, "height": 32, "width": 32, "num_inference_steps": 1, "output_type": output_type}
    images, videos = ours("nano"), ours("nano", Cosmos3VideoPipeline)
    pictures, clip = images(["a", "b"], **small), videos("a", num_frames=5, fps=12, **small)

    def latents(prompt, **given):
        return videos(prompt, num_frames=9, **small | {"output_type": "latent"}, **given).frames

    assert latents(["a", "b"], image=pictures).equal(latents(["a", "b"], image=list(pictures.images)))
    assert latents("a", video=clip).equal(latents("a", video=clip.frames[0]))
    assert read_video(clip).fps == 12
    with pytest.raises(ValueError, match="holds latents"):
        latents("a", image=images("a", **small | {"output_type": "latent"}))


def test_a_raw_stream_has_the_rate_that_its_codec_states(tmp_path):
    assert read_video(write(tmp_path / "a.h264", numbered(9))).fps == 10


def test_24_fps_on_a_60_hz_clock_holds_no_frame(tmp_path):
    starts = [round(1000 / 60 * int(2.5 * number)) for number in range(21)]
    clip = read_video(write(tmp_path / "a.mkv", numbered(21), starts=starts, bf="0"))
    assert (clip.fps, clip.length()) == (pytest.approx(24, rel=0.01), 21)


@pytest.mark.parametrize("kind", ["MPO", "HEIF"])
def test_a_photos_preview_is_no_frame_of_a_video(tmp_path, kind):
    pillow_heif.register_heif_opener()
    preview = Image.new("RGB", (32, 24))
    Image.fromarray(IMAGE).save(tmp_path / "photo", kind, save_all=True, append_images=[preview], quality=95)
    (frame,) = read_video(tmp_path / "photo").frames()
    assert frame.equal(read_image(tmp_path / "photo"))
