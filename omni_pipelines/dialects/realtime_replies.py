"""What SGLang's realtime video sends for each chunk: its frames in batches, and then its statistics."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

Reply = dict[str, Any] | bytes  # A map is sent as msgpack, and bytes as they are.
_RAW_FRAMES_PER_BATCH, _ENCODED_FRAMES_PER_BATCH = 16, 6
_LARGE_PAYLOAD_BYTES = 64 * 1024  # From here on, a payload follows its header as a message of its own.
_FAST_AND_SHARP = {"jpeg": {"subsampling": 0}, "webp": {"method": 0}}


class FrameEncoding(NamedTuple):
    format: str  # raw, jpeg or webp
    quality: int
    max_width: int | None

    @property
    def content_type(self) -> str:
        return "application/x-raw-rgb" if self.format == "raw" else f"image/{self.format}"


@dataclass(frozen=True)
class Chunk:
    session_id: str
    index: int
    event_id: int | None  # of the latest event that steered it
    frames: Sequence[Image.Image]

    @property
    def ids(self) -> dict[str, Any]:
        return {"request_id": f"{self.session_id}_{self.index}", "chunk_index": self.index}


def frame_replies(chunk: Chunk, encoding: FrameEncoding) -> Iterator[Reply]:
    batches = _batches(chunk, encoding)
    for index, frames in enumerate(batches):
        description, payload = _raw(frames) if encoding.format == "raw" else _encoded(frames, encoding)
        header = chunk.ids | description
        header |= {
            "content_type": encoding.content_type,
            "num_frames": len(frames),
            "total_size": len(payload),
            "frame_batch_index": index,
            "num_frame_batches": len(batches),
            "is_final_frame_batch": index == len(batches) - 1,
        }
        if chunk.event_id is not None:
            header["event_id"] = chunk.event_id
        if len(payload) < _LARGE_PAYLOAD_BYTES:
            yield {"type": "frame_batch", **header, "payload": payload}
        else:
            yield {"type": "frame_batch_header", **header}
            yield payload


def stats_reply(chunk: Chunk, encoding: FrameEncoding, *, sent_bytes: int, seconds: dict[str, float]) -> dict[str, Any]:
    """`seconds` has the phases, by SGLang's names. Those that we do not have took no time."""
    phases = {"request_prepare": 0.0, "header_write": 0.0, "raw_write": seconds["ws_write"], **seconds}
    phases["chunk_total"] = sum(seconds.values())
    return {
        "type": "chunk_stats",
        "session_id": chunk.session_id,
        **chunk.ids,
        "event_id": chunk.event_id,
        **{f"{phase}_ms": round(1000 * duration) for phase, duration in phases.items()},
        "num_batches": len(_batches(chunk, encoding)),
        "num_frames": len(chunk.frames),
        "raw_bytes": sum(3 * frame.width * frame.height for frame in chunk.frames),
        "ws_payload_bytes": sent_bytes,
        "content_type": encoding.content_type,
    }


def error_reply(message: str) -> dict[str, Any]:
    return {"type": "error", "content": message}


def _batches(chunk: Chunk, encoding: FrameEncoding) -> list[Sequence[Image.Image]]:
    size = _RAW_FRAMES_PER_BATCH if encoding.format == "raw" else _ENCODED_FRAMES_PER_BATCH
    return [chunk.frames[start : start + size] for start in range(0, len(chunk.frames), size)]


def _raw(frames: Sequence[Image.Image]) -> tuple[dict[str, Any], bytes]:
    payload = b"".join(frame.tobytes() for frame in frames)
    return _shape_of(frames[0]) | {"format": "rgb24", "encoding": "raw", "raw_size": len(payload)}, payload


def _encoded(frames: Sequence[Image.Image], encoding: FrameEncoding) -> tuple[dict[str, Any], bytes]:
    source_width, source_height = frames[0].size
    width = min(source_width, encoding.max_width or source_width)
    height = max(1, round(source_height * width / source_width))
    files = [_as_file(frame.resize((width, height)), encoding) for frame in frames]
    description = _shape_of(frames[0]) | {
        "format": encoding.format,
        "encoding": encoding.format,
        "width": width,
        "height": height,
        "preview_width": width,
        "preview_height": height,
        "source_width": source_width,
        "source_height": source_height,
        "payload_lengths": list(map(len, files)),
    }
    return description, b"".join(files)


def _shape_of(frame: Image.Image) -> dict[str, Any]:
    width, height = frame.size
    return {"width": width, "height": height, "channels": 3, "bytes_per_frame": 3 * width * height}


def _as_file(frame: Image.Image, encoding: FrameEncoding) -> bytes:
    buffer = io.BytesIO()
    frame.save(buffer, encoding.format, quality=encoding.quality, **_FAST_AND_SHARP[encoding.format])
    return buffer.getvalue()
