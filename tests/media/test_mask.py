"""One rule says what a mask redraws, whatever form the mask comes in."""

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from omni_pipelines.media.mask import read_mask
from tests.helpers.media import smooth_frames

REDRAWN = np.zeros((48, 80), np.uint8)
REDRAWN[8:24, 40:72] = 255
PHOTO = np.array(smooth_frames(1)[0])
HOLED = np.dstack([PHOTO, 255 - REDRAWN])
WHITE_PAINT = np.dstack([np.full_like(PHOTO, 255), REDRAWN])


def with_transparent_value(pixels, mode, value):
    image = Image.fromarray(pixels).convert(mode)
    image.info["transparency"] = value
    return image


MASKS = {
    "grey": Image.fromarray(REDRAWN),
    "opaque rgba": Image.fromarray(REDRAWN).convert("RGBA"),
    "nearly opaque": np.dstack([REDRAWN, np.full_like(REDRAWN, 253)]),
    "int64 ones": np.int64(REDRAWN // 255),
    "-1..1": REDRAWN / 127.5 - 1,
    "photo with a hole": Image.fromarray(HOLED),
    "black with a hole": Image.fromarray(HOLED * np.uint8([0, 0, 0, 1])),
    "la": Image.fromarray(HOLED).convert("LA"),
    "palette": with_transparent_value((255 - REDRAWN) // 2, "P", 0),
    "colour key": with_transparent_value((255 - REDRAWN) // 2, "RGB", (0, 0, 0)),
    "16 bits": with_transparent_value(np.uint16(255 - REDRAWN) * 99, "I;16", 0),
    "rgba array": HOLED,
    "rgba floats": HOLED / 255,
    "la tensor": torch.tensor(HOLED[..., 2:]).permute(2, 0, 1),
}


def assert_marks(mask, expected=REDRAWN):
    np.testing.assert_allclose(mask[0], expected, atol=0.01)


@pytest.mark.parametrize("form", MASKS)
def test_every_form_marks_the_same_part(form, tmp_path):
    assert_marks(read_mask(MASKS[form]))
    assert_marks(read_mask(read_mask(MASKS[form])))
    if isinstance(MASKS[form], Image.Image):
        MASKS[form].save(tmp_path / "mask.png")
        assert_marks(read_mask(tmp_path / "mask.png"))


def test_a_file_that_ffmpeg_reads_keeps_its_transparency(tmp_path):
    with av.open(tmp_path / "mask.mov", "w") as file:
        stream = file.add_stream("qtrle", rate=1, width=80, height=48, pix_fmt="argb")
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(HOLED, "rgba")), *stream.encode()])
    assert_marks(read_mask(tmp_path / "mask.mov"))


def test_an_animation_is_no_mask(tmp_path):
    Image.fromarray(REDRAWN).save(tmp_path / "mask.gif", append_images=[Image.fromarray(255 - REDRAWN)], save_all=True)
    with pytest.raises(ValueError, match="is an animation"):
        read_mask(tmp_path / "mask.gif")


def test_half_transparent_is_half_redrawn():
    assert_marks(read_mask(np.dstack([PHOTO, 255 - REDRAWN // 2])), REDRAWN // 2)


@pytest.mark.parametrize(
    "paint",
    [
        WHITE_PAINT,
        Image.fromarray(WHITE_PAINT).convert("LA"),
        with_transparent_value(REDRAWN, "P", 0),
        np.dstack([Image.fromarray(REDRAWN).filter(ImageFilter.GaussianBlur(4))] * 4),  # premultiplied
    ],
)
def test_white_paint_on_a_transparent_layer_is_refused(paint):
    with pytest.raises(ValueError, match=r"white paint on a transparent layer.*getchannel"):
        read_mask(paint)


def test_white_paint_is_read_as_advised_or_by_openais_rule():
    assert_marks(read_mask(Image.fromarray(WHITE_PAINT).getchannel("A")))
    assert_marks(read_mask(WHITE_PAINT, refuse_white_paint=False), 255 - REDRAWN)
