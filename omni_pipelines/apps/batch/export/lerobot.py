"""LeRobot's format v3.0. Each video is an episode, whose row t has frame t and the action that leads on from it."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import av
import numpy as np

from omni_pipelines.apps.batch.export import statistics
from omni_pipelines.apps.batch.export.samples import Sample, Samples
from omni_pipelines.apps.batch.export.shards import Read
from omni_pipelines.apps.batch.export.splits import Splits
from omni_pipelines.media.read import read_video
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.files import ACTIONS_SUFFIX

CAMERA = "observation.images.main"
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH = f"data/{_FILE}.parquet"
_EPISODES_PATH = f"meta/episodes/{_FILE}.parquet"
_VIDEO_PATH = f"videos/{{video_key}}/{_FILE}.mp4"
_FILES_IN_A_CHUNK = 1000
_EPISODES_IN_A_FILE = 1000
_INDEXES = ("frame_index", "episode_index", "index", "task_index")
_FRAMES_FOR_STATISTICS = 100  # of an episode, evenly spaced
_PIXELS_FOR_STATISTICS = 150  # along a frame's longer side, at least
_TASKS_FOR_PANDAS = {  # LeRobot looks a task up in the index of a DataFrame.
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": "task_index", "pandas_type": "int64", "numpy_type": "int64", "metadata": None},
        {"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None},
    ],
}


class _Form(NamedTuple):
    """What all episodes of a data set have in common."""

    fps: float
    height: int
    width: int
    codec: str
    pixel_format: str
    action_width: int
    domain_name: str | None
    normalized: bool


def write_lerobot(target: Path, samples: Samples, splits: Splits, read: Read, shard_bytes: int) -> None:
    """Each split is a data set of its own, since LeRobot trains on all episodes of one, whatever its `splits` say."""
    form = _common_form(samples)
    for split, numbers in splits.items():
        _Writer(target / split if len(splits) > 1 else target, form, shard_bytes).write(read(numbers))


def _common_form(samples: Samples) -> _Form:
    first = samples[0]
    form = _form_of(first)
    for sample in samples:
        for name, value, expected in zip(_Form._fields, _form_of(sample), form, strict=True):
            if value != expected:
                raise ValueError(
                    f"The episodes of a LeRobot data set have one {name}, but {first.name} has {expected} and "
                    f"{sample.name} has {value}. Render them to separate folders."
                )
    return form


def _form_of(sample: Sample) -> _Form:
    actions = sample.read_actions()
    settings = sample.entry.get("settings", {})
    if actions is None and "actions" in settings:
        beside = sample.path.with_suffix(ACTIONS_SUFFIX)
        raise FileNotFoundError(f"{sample.path} was made from {settings['actions']}. Copy that file to {beside}.")
    if actions is None or sample.suffix != ".mp4":
        raise ArgumentError("LeRobot's format holds MP4 videos with actions, and {} is none.", sample.path)

    try:
        with av.open(sample.path.resolve(), format="mp4") as file:
            stream = file.streams.video[0]
            video = (float(stream.base_rate or 0), stream.height, stream.width)
            encoding = (stream.codec.canonical_name, str(stream.pix_fmt))
    except (av.FFmpegError, IndexError):
        raise ArgumentError("{} is damaged, or is no MP4.", sample.path) from None
    domain = settings.get("domain_name")
    domain_name = "+".join(sorted(set(domain))) if isinstance(domain, list) else domain
    return _Form(*video, *encoding, actions.shape[1], domain_name, sample.has_normalized_actions)


class _Writer:
    """Videos are copied, and not encoded again or joined. So each episode has a video file of its own."""

    def __init__(self, root: Path, form: _Form, shard_bytes: int) -> None:
        self.pa, self.pq = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
        self.root = root
        self.form = form
        self.shard_bytes = shard_bytes
        self.tasks: dict[str, int] = {}
        self.total_episodes = 0
        self.total_frames = 0
        self.colours = np.zeros((3, 256), np.int64)  # a histogram of each channel
        self.sampled_frames = 0
        self.waiting_episodes: list[dict[str, Any]] = []
        self.data_number = -1
        self.data_bytes = 0
        self.data_writer: Any = None

    def write(self, samples: Iterator[Sample]) -> None:
        with ExitStack() as files:
            files.callback(self._close_data_file)
            numbers = statistics.NumberSpool(files.enter_context(TemporaryFile()))
            rows = files.enter_context(self._path("meta/samples.jsonl").open("w"))
            for sample in samples:
                rows.write(json.dumps({**sample.row, "episode_index": self.total_episodes}) + "\n")
                numbers.add(self._add_episode(sample))
            overall = numbers.statistics() | {CAMERA: statistics.of_colours(self.colours, self.sampled_frames)}
        self._write_episodes()
        self._write_tasks()
        self._path("meta/stats.json").write_text(json.dumps(overall, indent=4))
        self._path("meta/info.json").write_text(json.dumps(self._info(), indent=4))

    def _add_episode(self, sample: Sample) -> dict[str, np.ndarray]:
        video_place = _place(self.total_episodes)
        video_path = self._path(_VIDEO_PATH.format(video_key=CAMERA, **video_place))
        video_path.write_bytes(sample.read())
        actions = sample.read_actions()
        assert actions is not None
        # The last frame has no action, and actions past the video's end have no result.
        length = min(len(actions), read_video(video_path).length() - 1)
        if not length:
            raise ArgumentError("{} has one frame, so it shows no action.", sample.path)

        steps = np.arange(length)
        frames = {
            "action": actions[:length],
            "timestamp": (steps / self.form.fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(length, self.total_episodes),
            "index": self.total_frames + steps,
            "task_index": np.full(length, self.tasks.setdefault(sample.prompt, len(self.tasks))),
        }
        self._write_frames(frames)
        stats = {name: statistics.of_numbers(values) for name, values in frames.items()}
        stats[CAMERA] = self._measure_colours(video_path, length)

        episode = {
            "episode_index": self.total_episodes,
            "tasks": [sample.prompt],
            "length": length,
            **_prefixed("data", _place(self.data_number)),
            "dataset_from_index": self.total_frames,
            "dataset_to_index": self.total_frames + length,
            **_prefixed(f"videos/{CAMERA}", video_place),
            **_prefixed(f"videos/{CAMERA}", {"from_timestamp": 0.0, "to_timestamp": length / self.form.fps}),
            **{f"stats/{name}/{key}": value for name, facts in stats.items() for key, value in facts.items()},
            **_prefixed("meta/episodes", _place(self.total_episodes // _EPISODES_IN_A_FILE)),
        }
        self.waiting_episodes.append(episode)
        self.total_episodes += 1
        self.total_frames += length
        if len(self.waiting_episodes) == _EPISODES_IN_A_FILE:
            self._write_episodes()
        return frames

    def _measure_colours(self, video_path: Path, length: int) -> statistics.Statistics:
        indexes = np.linspace(0, length - 1, min(length, _FRAMES_FOR_STATISTICS)).round().astype(int).tolist()
        stride = max(1, max(self.form.height, self.form.width) // _PIXELS_FOR_STATISTICS)
        colours = np.zeros_like(self.colours)
        for frame in read_video(video_path).at(indexes):
            channels = frame[:, ::stride, ::stride].flatten(1).byte().numpy()
            colours += [np.bincount(channel, minlength=256) for channel in channels]
        self.colours += colours
        self.sampled_frames += len(indexes)
        return statistics.of_colours(colours, len(indexes))

    def _write_frames(self, frames: dict[str, np.ndarray]) -> None:
        """An episode is a row group, which never spans two files."""
        action = self.pa.array(frames["action"].ravel())
        if self.form.action_width > 1:  # LeRobot stores a feature of shape [1] as a scalar.
            action = self.pa.FixedSizeListArray.from_arrays(action, self.form.action_width)
        table = self.pa.table(frames | {"action": action})
        if self.data_writer is None or self.data_bytes + table.nbytes > self.shard_bytes:
            self._close_data_file()
            self.data_number += 1
            self.data_bytes = 0
            path = self._path(_DATA_PATH.format(**_place(self.data_number)))
            self.data_writer = self.pq.ParquetWriter(path, table.schema)
        self.data_writer.write_table(table)
        self.data_bytes += table.nbytes

    def _close_data_file(self) -> None:
        if self.data_writer is not None:
            self.data_writer.close()

    def _write_episodes(self) -> None:
        if self.waiting_episodes:
            path = _EPISODES_PATH.format(**_place((self.total_episodes - 1) // _EPISODES_IN_A_FILE))
            self.pq.write_table(self.pa.Table.from_pylist(self.waiting_episodes), self._path(path))
            self.waiting_episodes = []

    def _write_tasks(self) -> None:
        columns = {"task_index": list(self.tasks.values()), "task": list(self.tasks)}
        table = self.pa.table(columns, metadata={"pandas": json.dumps(_TASKS_FOR_PANDAS)})
        self.pq.write_table(table, self._path("meta/tasks.parquet"))

    def _info(self) -> dict[str, Any]:
        form = self.form
        fps = int(form.fps) if form.fps.is_integer() else form.fps
        video = {"height": form.height, "width": form.width, "codec": form.codec, "pix_fmt": form.pixel_format}
        video_info = {f"video.{name}": value for name, value in (video | {"fps": fps, "channels": 3}).items()}
        camera = {
            "dtype": "video",
            "shape": [form.height, form.width, 3],
            "names": ["height", "width", "channels"],
            "info": video_info | {"has_audio": False, "is_depth_map": False},
        }
        return {
            "codebase_version": "v3.0",
            "robot_type": form.domain_name,
            "fps": fps,
            "total_episodes": self.total_episodes,
            "total_frames": self.total_frames,
            "total_tasks": len(self.tasks),
            "chunks_size": _FILES_IN_A_CHUNK,
            "data_files_size_in_mb": 100,  # These two are LeRobot's defaults, for the files that it adds.
            "video_files_size_in_mb": 200,
            "splits": {"train": f"0:{self.total_episodes}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH,
            "features": {
                CAMERA: camera,
                "action": {"dtype": "float32", "shape": [form.action_width], "names": None},
                "timestamp": {"dtype": "float32", "shape": [1], "names": None},
                **{name: {"dtype": "int64", "shape": [1], "names": None} for name in _INDEXES},
            },
        }

    def _path(self, name: str) -> Path:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _place(number: int) -> dict[str, int]:
    chunk_index, file_index = divmod(number, _FILES_IN_A_CHUNK)
    return {"chunk_index": chunk_index, "file_index": file_index}


def _prefixed(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
