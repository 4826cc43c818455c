"""Images to files."""

from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from omni_pipelines.media.files import replacing
from omni_pipelines.media.metadata import parameters_text
from omni_pipelines.spec.files import IMAGE_SUFFIXES, require_suffix

_JPEG_EXIF_LIMIT = 65_000


def write_image(image: Image.Image, path: Path, metadata: str | None) -> None:
    """`metadata` goes in a PNG's text chunk `omni`, and in the EXIF image description of the other formats."""
    suffix = require_suffix(path, IMAGE_SUFFIXES)
    options: dict[str, Any] = {} if suffix == ".png" else {"quality": 95}
    if metadata and suffix == ".png":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_text("omni", metadata)
        options["pnginfo"].add_text("parameters", parameters_text(metadata))
    elif metadata:
        if suffix != ".webp" and len(metadata) > _JPEG_EXIF_LIMIT:
            raise ValueError(
                f"The prompts are too long for a JPEG's metadata. Save {path.name} as PNG, or without metadata."
            )
        options["exif"] = exif_with(metadata)
    # Encode in memory first, because Pillow does not notice when a full disk truncates its last write.
    encoded = BytesIO()
    image.save(encoded, Image.registered_extensions()[suffix], **options)
    with replacing(path) as partial:
        partial.write_bytes(encoded.getvalue())


def exif_with(metadata: str) -> Image.Exif:
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = metadata
    return exif
