"""What a client of SGLang's realtime video sends: the message that starts a world, and the events that steer it."""

from collections import deque
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, TypeAdapter

from omni_pipelines.dialects.http_dialect import LEFT_OUT, OFF, Dialect, each, names_in
from omni_pipelines.dialects.http_fields import Fields, PathOf
from omni_pipelines.dialects.http_values import BOOL, WHOLE, one_of
from omni_pipelines.dialects.realtime_replies import FrameEncoding
from omni_pipelines.dialects.vllm_omni import PERCENT, Adapters, take_settings
from omni_pipelines.dialects.vllm_omni_fields import FIELDS, MEDIA
from omni_pipelines.spec.arguments import Arguments, Real, shown
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.world_model import WorldModel

Row = list[float]
MOST_ROWS = 4096  # in a script, as in SGLang
_FIELDS = {
    *("model", "guardrails", "cache_salt", "prompt", "image", "seed", "lora", "normalized", "num_inference_steps"),
    *("size", "width", "height", "resolution", "aspect_ratio", "fps", "condition_inputs", "max_chunks"),
    *("realtime_output_format", "realtime_output_pacing", "realtime_preview_max_width", "output_compression"),
}
_INIT = MEDIA | Dialect(
    aliases={"first_frame": "image"},
    fixed=dict.fromkeys(FIELDS, LEFT_OUT)
    | each("realtime_causal_sink_size realtime_causal_kv_cache_num_frames frustum_geometry", LEFT_OUT)
    | each("upsample format_prompt_as_json", OFF)
    | each("guidance_scale count", (1,)),
    harmless=names_in("type num_frames seconds"),  # SGLang's own page sends a length, which a world does not have.
)
_POSITIVE: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(gt=0, strict=True)])
_FRAME_FORMAT = one_of("raw", "jpeg", "webp")
_USUAL_QUALITY = {"raw": 100, "jpeg": 95, "webp": 90}


class Init(NamedTuple):
    arguments: dict[str, Any]  # of `start`
    script: Any  # the rows to start with, not yet checked
    max_chunks: int | None
    is_paced: bool
    encoding: FrameEncoding


def init_fields(message: dict[Any, Any]) -> Fields:
    if message.get("type") != "init":
        raise ArgumentError("The first message should have the `type` init.")
    return Fields(((str(name), value) for name, value in message.items()), _FIELDS, _INIT)


def read_init(fields: Fields, path_of: PathOf, adapters: Adapters, model: WorldModel) -> Init:
    if "prompt" not in fields:
        raise ArgumentError("`prompt` is required.")
    given = fields.pop("condition_inputs", {})
    conditions = fields.nested("condition_inputs", given, ("domain_name", "domain_id", "action_rows"))
    if (domain_name := _domain_name(conditions, model)) is not None:
        fields.add("domain_name", domain_name, "domain_name")
    frame_format = fields.take("realtime_output_format", _FRAME_FORMAT, "raw")
    quality = fields.take("output_compression", PERCENT, _USUAL_QUALITY[frame_format])
    max_width = fields.take("realtime_preview_max_width", _POSITIVE)
    if max_width and frame_format == "raw":
        raise ArgumentError("`realtime_preview_max_width` goes with the `realtime_output_format` jpeg or webp.")
    return Init(
        script=conditions.get("action_rows"),
        max_chunks=fields.take("max_chunks", _POSITIVE),
        is_paced=fields.take("realtime_output_pacing", BOOL, False),
        encoding=FrameEncoding(frame_format, quality, max_width),
        arguments={"normalized": True} | take_settings(fields, path_of, adapters),  # SGLang takes normalized rows.
    )


def _domain_name(conditions: Fields, model: WorldModel) -> Any:
    """Embodiments with the same id have the same action space, so any of their names will do."""
    name, domain_id = conditions.get("domain_name"), conditions.take("domain_id", WHOLE)
    if domain_id is None:
        return name
    names = [known for known, body in model.conditioning.embodiments.items() if body.domain_id == domain_id]
    if not names or name not in (None, *names):
        raise ArgumentError("`domain_id` {} should be that of an embodiment, and agree with `domain_name`.", domain_id)
    return name or names[0]


class _Event(Arguments):
    model_config = ConfigDict(extra="ignore")  # SGLang's page adds the time of each.

    type: Literal["event"]
    kind: Literal["action"]
    payload: Any
    event_id: int | None = None


class _Rows(Arguments):
    payload: Annotated[list[Annotated[list[Real], Field(fail_fast=True)]], Field(fail_fast=True)]


class Event(NamedTuple):
    rows: list[Row]
    is_script: bool  # Otherwise each row is held until the next.
    id: int | None = None


def read_event(message: dict[Any, Any]) -> Event:
    """The payload is a row to hold, a script of rows, or the transitions between held rows."""
    event = _Event.check(message)
    payload = event.payload
    if isinstance(payload, dict):
        return Event(read_rows(_held_rows(payload)), is_script=False, id=event.event_id)
    is_script = isinstance(payload, list) and any(isinstance(item, list) for item in payload)
    return Event(read_rows(payload if is_script else [payload]), is_script, event.event_id)


def read_rows(rows: Any) -> list[Row]:
    checked = _Rows.check({"payload": rows}).payload
    if not 1 <= len(checked) <= MOST_ROWS:
        raise ArgumentError("There should be from 1 to {:,} rows (got {:,}).", MOST_ROWS, len(checked))
    return checked


def _held_rows(payload: dict[Any, Any]) -> list[Any]:
    transitions = payload.get("transitions")
    has_maps = isinstance(transitions, list) and all(isinstance(transition, dict) for transition in transitions)
    if payload.get("mode") != "state" or not has_maps:
        raise ArgumentError("A `payload` that is a map needs the mode state and transitions (got {}).", shown(payload))
    return [transition.get("actions") for transition in payload["transitions"]]


class ActionQueue:
    """The rows for the coming steps. Each event replaces what is left of the earlier ones."""

    def __init__(self, still: Row) -> None:
        self.event_id: int | None = None
        self._still = self._held = still
        self._script: deque[Row] = deque()
        self._tap: Row | None = None  # the latest moving row that no step has seen yet

    @property
    def has_script(self) -> bool:
        return bool(self._script)

    def add(self, event: Event) -> None:
        self.event_id = event.id
        if event.is_script:
            self._script, self._held, self._tap = deque(event.rows), self._still, None
            return
        self._script.clear()
        for row in event.rows:
            self._held = row
            if row != self._still:
                self._tap = row

    def take(self, count: int) -> list[Row]:
        """A key that was pressed and released between two steps still counts for one row."""
        rows = [self._script.popleft() if self._script else self._held for _ in range(count)]
        if self._tap is not None:
            rows[0], self._tap = self._tap, None
        return rows
