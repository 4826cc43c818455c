"""The Play tab, in which a visitor steers a world. play.js is its other half."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import gradio as gr
from PIL import Image
from pydantic import Field

from omni_pipelines.apps.demo.form import parsed_seed
from omni_pipelines.apps.demo.games import Game, Games, NoGameError
from omni_pipelines.apps.demo.results import readable
from omni_pipelines.apps.demo.tab import SERVER_EVENT
from omni_pipelines.apps.demo.uploads import Upload, first_frame, upload_component
from omni_pipelines.apps.demo.widgets import data_url, message, widget
from omni_pipelines.apps.pipelines import public_name
from omni_pipelines.spec.arguments import Arguments, Real

_SOLIDS = ["A red cube on a white table.", "A yellow cone on a black table.", "A blue sphere on a wooden table."]
_LONGEST_SIDE = 1024  # of a frame that is sent to the browser
_Direction = Annotated[Real, Field(ge=-1, le=1)]


class _Command(Arguments):
    key: str
    command: Literal["step", "rewind", "download"]
    right: _Direction = 0
    up: _Direction = 0


class PlayTab:
    def __init__(self, games: Games) -> None:
        self.games = games

        def play(command: Any) -> str:  # play.js calls it directly, since Gradio's queue would delay each step.
            return self._answer(command)

        examples = _SOLIDS if public_name(games.pipeline) == "mini-world" else []
        label = "Scene, with one solid" if examples else "Scene"
        with gr.Row(equal_height=True):
            prompt = gr.Textbox(next(iter(examples), ""), label=label, max_lines=8, scale=5)
            with gr.Column(min_width=120, elem_classes="omni-buttons"):
                start = gr.Button("Start", variant="primary", min_width=100)
        with gr.Row():
            with gr.Column(scale=3, min_width=300):
                self.screen = widget("play", {}, server_functions=[play])
            with gr.Column(scale=2, min_width=300):
                image = upload_component("First frame (optional)")
                seed = gr.Textbox("-1", label="Seed (-1: any)", max_lines=1)
                if examples:
                    gr.Examples(examples, prompt)
        inputs = [prompt, image, seed]
        gr.on([start.click, prompt.submit], self._start, inputs, self.screen, preprocess=False, **SERVER_EVENT)

    def _start(self, request: gr.Request, prompt: str, upload: Upload | None, seed: str) -> str:
        visitor = request.session_hash
        try:
            self.games.start(visitor, prompt, image=upload and first_frame(upload), seed=parsed_seed(seed))
            with self.games.playing(visitor) as game:
                world = game.world
                # JavaScript's numbers end at 2**53.
                described = {"key": visitor, "fps": world.fps, "seed": str(world.seed)}
                return message(game=described, **_shown(game, [world.frame]))
        except Exception as error:
            return message(error=readable(error))

    def _answer(self, given: Any) -> str:
        try:
            command = _Command.check(given)
            with self.games.playing(command.key) as game:
                return message(**self._carry_out(command, game))
        except Exception as error:
            return message(error=readable(error), isOver=isinstance(error, NoGameError))

    def _carry_out(self, command: _Command, game: Game) -> dict[str, Any]:
        if command.command == "step":
            return _shown(game, game.step(command.right, command.up))
        if command.command == "rewind":
            game.rewind()
            return _shown(game, [game.world.frame])
        with TemporaryDirectory() as folder:
            file = Path(folder, f"world-seed-{game.world.seed}.mp4")
            game.world.save(file)
            return {"path": self.screen.move_resource_to_block_cache(file), "name": file.name}


def _shown(game: Game, frames: Sequence[Image.Image]) -> dict[str, Any]:
    return {"frames": [data_url(frame, _LONGEST_SIDE) for frame in frames], "numFrames": game.world.num_frames}
