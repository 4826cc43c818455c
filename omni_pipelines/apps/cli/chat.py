"""`omni chat`: a conversation with a language model in the terminal."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.placement import Placement
from omni_pipelines.media.text_files import read_text
from omni_pipelines.spec.quantization import Quantize

# These flags are not passed on as settings.
_OWN = ("message", "model", "system", "device", "dtype", "revision", "compile", "image", "video", "json_schema")
_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"
Message = dict[str, Any]


@dataclass
class Chat(Placement):
    """Talk to a language model. Ctrl-C stops an answer, /clear starts anew, and Ctrl-D leaves.

    /image PATH and /video PATH show a file to a model that sees, together with the next message.
    """

    message: tyro.conf.Positional[str | None] = None
    """Answer this and leave. Piped input counts as one message."""
    model: Annotated[str, tyro.conf.arg(aliases=["-m"])] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hub id or a folder: Llama, Qwen, Cosmos3 or Fast-dLLM v2. Or mini-text, which only describes solids."""
    quantize: Quantize | None = None
    """Store the weights in 8 bits. The dynamic kinds multiply in 8 bits too."""
    compile: bool = False
    """Replay decoding as graphs on a GPU, or compile it on a CPU that lacks the native kernels."""
    cuda_graphs: bool = False
    """Replay decoding as graphs on a GPU."""
    image: tyro.conf.UseAppendAction[tuple[Path, ...]] = ()
    """An image to go with the first message. May be repeated."""
    video: tyro.conf.UseAppendAction[tuple[Path, ...]] = ()
    """The same for a video."""
    json_schema: Path | None = None
    """A file with a JSON schema, which every answer keeps to."""
    system: str | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    """0 is greedy. The checkpoint's own if left out."""
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    decoding_strategy: Literal["autoregressive", "fast_dllm_v2", "multi_bd"] | None = None
    """The checkpoint's own if left out. The flags below are for the two diffusion strategies."""
    threshold: float | None = None
    block_size: int | None = None
    sub_block_size: int | None = None
    use_block_cache: bool = False
    buffer_size: int | None = None
    add_block_threshold: float | None = None
    semi_complete_threshold: float | None = None

    def run(self) -> int:
        given = {field.name: getattr(self, field.name) for field in fields(self) if field.name not in _OWN}
        settings = {name: value for name, value in given.items() if value is not None and value is not False}
        if self.json_schema is not None:
            settings["json_schema"] = read_text(self.json_schema)
        shown = [_part("image", path) for path in self.image] + [_part("video", path) for path in self.video]
        llm = omni_pipelines.TextPipeline.from_pretrained(self.model, **self.llm_options(), **settings)
        if self.compile:
            llm.compile()
        opening = [{"role": "system", "content": self.system}] if self.system else []
        if self.message is not None or not sys.stdin.isatty():
            message = sys.stdin.read().strip() if self.message is None else self.message
            if not message:
                raise ValueError("There is no message to answer.")
            self._answer(llm, [*opening, _from_user(message, shown)], _Printer())
        else:
            self._converse(llm, opening, shown)
        return 0

    def _converse(self, llm: Any, opening: list[Message], shown: list[dict[str, Any]]) -> None:
        history = list(opening)
        for message in _typed():
            command, _, path = message.partition(" ")
            if message == "/clear":
                history, shown = list(opening), []
            elif command in ("/image", "/video"):
                try:
                    shown.append(_part(command[1:], _typed_path(path)))
                except OSError as error:
                    print(f"omni: {error}", file=sys.stderr)
            else:
                history, shown = self._turn(llm, history, _from_user(message, shown)), []

    def _turn(self, llm: Any, history: list[Message], message: Message) -> list[Message]:
        """Returns the history with the message and its answer. An interrupted answer is kept as far as it got."""
        asked = [*history, message]
        printer = _Printer()
        try:
            self._answer(llm, asked, printer)
        except KeyboardInterrupt:
            print()
        except (ValueError, OSError) as error:
            print(f"omni: {error} /clear starts anew.", file=sys.stderr)
            return history
        return [*asked, printer.message]

    def _answer(self, llm: Any, messages: list[Message], printer: "_Printer") -> None:
        llm(messages, seed=self.seed, on_update=printer.show)
        print()


class _Printer:
    """On a terminal the thought is dim, and has no tags. A pipe gets the text as the model wrote it."""

    def __init__(self) -> None:
        self.thought = self.answer = ""

    @property
    def message(self) -> Message:
        thought = {"reasoning_content": self.thought} if self.thought else {}
        return {"role": "assistant", "content": self.answer, **thought}

    def show(self, update: Any) -> None:
        starts_answer = bool(update.answer) and not self.answer
        self.thought += update.thought
        self.answer += update.answer
        if not sys.stdout.isatty():
            print(update.text, end="", flush=True)
            return
        dimmed = f"{_DIM}{update.thought}{_NORMAL}" if update.thought else ""
        gap = "\n\n" if starts_answer and self.thought else ""
        print(dimmed + gap + update.answer, end="", flush=True)


def _part(kind: str, path: Path) -> dict[str, Any]:
    if not path.expanduser().is_file():
        raise FileNotFoundError(f"There is no file {str(path)!r}.")
    return {"type": kind, kind: path}


def _typed_path(text: str) -> Path:
    """A terminal puts quotes around the path of a dropped file, or a backslash before each space."""
    return Path(text.strip().strip("'\"").replace("\\ ", " "))


def _from_user(text: str, shown: list[dict[str, Any]]) -> Message:
    return {"role": "user", "content": [*shown, {"type": "text", "text": text}] if shown else text}


def _typed() -> Iterator[str]:
    try:
        while True:
            if message := input("> ").strip():
                yield message
    except EOFError:
        print()
