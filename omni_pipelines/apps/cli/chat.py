"""`omni chat`: a conversation with a language model in the terminal."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.placement import LOADING_GROUPS, Placement
from omni_pipelines.media.text_files import read_text
from omni_pipelines.spec.quantization import Quantize

# These flags are not passed on as settings.
_OWN = ("message", "model", "system", "device", "dtype", "revision", "compile", "image", "video", "json_schema")
_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"
Message = dict[str, Any]


@dataclass
class Chat(Placement):
    """Chat with a language model in the terminal.

    Ctrl-C stops an answer, /clear starts a new chat, and Ctrl-D exits. /image PATH and /video PATH attach a file to the
    next message, for a vision model. A reasoning model's thinking is dimmed.

    Sampling settings that you leave out are the checkpoint's own. On a CPU the default dtype is float32, and
    --dtype bfloat16 decodes faster.
    """

    GROUPS = {
        "Messages": "message system image video json_schema",
        **LOADING_GROUPS,
        "Sampling": "max_new_tokens temperature top_k top_p repetition_penalty seed",
        "Block diffusion, for Fast-dLLM v2 models": "decoding_strategy threshold block_size sub_block_size "
        "use_block_cache buffer_size add_block_threshold semi_complete_threshold",
    }
    EXAMPLES = ("omni chat", 'omni chat "What is this?" --image photo.jpg -m Qwen/Qwen3-VL-2B-Instruct')

    message: tyro.conf.Positional[str | None] = None
    """Answer this message and exit. Without it, piped input counts as one message."""
    model: Annotated[str, tyro.conf.arg(aliases=["-m"])] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Llama, Qwen, Cosmos3 or Fast-dLLM v2 model, as a Hub id or a folder. The built-in mini-text needs no download,
    but only describes solids."""
    quantize: Quantize | None = None
    """Store the weights in 8 bits. The dynamic kinds also run the matmuls in 8 bits."""
    compile: bool = False
    """Replay decoding as CUDA graphs on a GPU, or compile it on a CPU that lacks the native kernels."""
    cuda_graphs: bool = False
    """Replay decoding as CUDA graphs on a GPU."""
    image: tyro.conf.UseAppendAction[tuple[Path, ...]] = ()
    """Attach an image to the first message."""
    video: tyro.conf.UseAppendAction[tuple[Path, ...]] = ()
    """Attach a video to the first message."""
    json_schema: Path | None = None
    """Constrain every answer to the JSON schema in this file."""
    system: Annotated[str | None, tyro.conf.arg(metavar="PROMPT")] = None
    """Start the chat with this system prompt."""
    max_new_tokens: int | None = None
    """The most tokens in an answer."""
    temperature: float | None = None
    """The sampling temperature. 0 always takes the likeliest token."""
    top_k: int | None = None
    """Sample only from this many of the likeliest tokens."""
    top_p: float | None = None
    """Sample only from the likeliest tokens that add up to this probability."""
    repetition_penalty: float | None = None
    """Penalize tokens that have appeared already. 1 turns it off."""
    seed: int | None = None
    """The seed of every answer. Default: a random one."""
    decoding_strategy: Literal["autoregressive", "fast_dllm_v2", "multi_bd"] | None = None
    """How to decode. multi_bd works on several blocks in a forward pass. Default: the checkpoint's own."""
    threshold: float | None = None
    """Accept a token once its probability is above this. 1 accepts one token in each forward pass."""
    block_size: int | None = None
    """The tokens in an attention block. Any but the trained size costs quality."""
    sub_block_size: int | None = None
    """With fast_dllm_v2, fill each block from left to right in runs of this many tokens."""
    use_block_cache: bool = False
    """With fast_dllm_v2, run only the current sub-block. That is faster, but the text may differ."""
    buffer_size: int | None = None
    """With multi_bd, the most blocks in a forward pass."""
    add_block_threshold: float | None = None
    """With multi_bd, start a new block once this share of the newest one is decoded."""
    semi_complete_threshold: float | None = None
    """With multi_bd, the share of a block to decode before the next block may accept a token below --threshold."""

    def run(self) -> int:
        given = {field.name: getattr(self, field.name) for field in fields(self) if field.name not in _OWN}
        settings = {name: value for name, value in given.items() if value is not None and value is not False}
        if self.json_schema is not None:
            settings["json_schema"] = read_text(self.json_schema)
        shown = [_part("image", path) for path in self.image] + [_part("video", path) for path in self.video]
        message = self._only_message()
        llm = omni_pipelines.TextPipeline.from_pretrained(self.model, **self.llm_options(), **settings)
        if self.compile:
            llm.compile()
        opening = [{"role": "system", "content": self.system}] if self.system else []
        if message is None:
            self._converse(llm, opening, shown)
        else:
            self._answer(llm, [*opening, _from_user(message, shown)], _Printer())
        return 0

    def _only_message(self) -> str | None:
        """The message to answer before exiting, or None for a conversation."""
        if self.message is None and sys.stdin.isatty():
            return None
        message = sys.stdin.read().strip() if self.message is None else self.message
        if not message:
            raise ValueError("There is no message to answer.")
        return message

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
