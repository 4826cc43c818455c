import io

import pytest
from PIL import Image

from omni_pipelines import Cosmos3VideoPipeline


def test_saving_to_a_file_object(ours, tmp_path):
    small = {"width": 32, "height": 32, "num_inference_steps": 1}
    image, video = ours("nano")("a", **small), ours("nano", Cosmos3VideoPipeline)("a", num_frames=5, **small)
    for result, kind in ((image, "PNG"), (image, "jpeg"), (video, "mp4"), (video, ".gif")):
        (path,) = result.save(tmp_path / f"a.{kind.lstrip('.')}")
        buffer = io.BytesIO()
        assert result.save(buffer, format=kind) == []
        assert buffer.getvalue() == path.read_bytes()
    with (tmp_path / "b.webp").open("wb") as file:
        image.save(file)
    assert Image.open(tmp_path / "b.webp").format == "WEBP"
    with pytest.raises(ValueError, match="needs a `format`"):
        image.save(io.BytesIO())
    with pytest.raises(ValueError, match="takes one sample"):
        ours("nano")(["a", "b"], **small).save(io.BytesIO(), format="png")
