"""Follows a page of the manual, in a folder that has the files and small stand-ins for the models that it names."""

import json
import re
import shlex
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from safetensors.torch import save_file

from omni_models.loading.files import BUILTIN
from omni_pipelines.apps.cli import main
from tests.helpers.adapters import random_adapter
from tests.helpers.contrastive import write_contrastive
from tests.helpers.convrot import write_convrot
from tests.helpers.media import smooth_frames, write_clip
from tests.helpers.processes import omni, run_ranks
from tests.helpers.serving import until
from tests.helpers.tool_calls import TEMPLATES

SMALL = {"height": 48, "width": 80, "num_inference_steps": 2}
_DEFAULTS = {"format_version": 1, "image": SMALL, "video": SMALL | {"num_frames": 5}}
_SHORTER = {
    "train": "--max-train-steps 2",
    "batch": "--steps 2",
    "chat": "--max-new-tokens 4",
    "check": "--steps 2 --repeats 1 --height 64 --width 64",
}
_PORTS = {"serve": "8000", "demo": "7860"}
_RUN_ELSEWHERE = ("pip", "make", "source", "hf")  # by .ci/run, .ci/extras and tests/gpu/test_runner.py, or by the user


def blocks_of(page):
    """Each block's language and text."""
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S)


def write_quick_mini(folder, *, image_steps):
    """mini with fewer steps. In the working folder, it comes before the built-in one."""
    shutil.copytree(BUILTIN / "mini", folder)
    defaults = json.loads((folder / "omni_defaults.json").read_text())
    defaults["image"]["num_inference_steps"] = image_steps
    defaults["video"]["num_inference_steps"] = 2
    defaults["training"] |= {"max_train_steps": 2, "lr_warmup_steps": 1}
    (folder / "omni_defaults.json").write_text(json.dumps(defaults))


def write_models(cosmos3, llm, seeing_llm):
    for name in ("Nano", "Super", "Edge", "Edge-Policy-DROID"):
        folder = Path(shutil.copytree(cosmos3, f"nvidia/Cosmos3-{name}"))
        (folder / "omni_defaults.json").write_text(json.dumps(_DEFAULTS))
        (folder / "assets").mkdir()
        (folder / "assets/negative_prompt.json").write_text(json.dumps({"subjects": ["a blur"]}))
    policy = {"model": {"config": {"vlm_config": {"model_name": "nvidia/Cosmos3-Edge-Policy-DROID"}}}}
    (folder / "config.json").write_text(json.dumps(policy))
    write_convrot(Path(shutil.copytree("nvidia/Cosmos3-Nano", "nano-int4")), 4)
    shutil.copytree(llm, "HuggingFaceTB/SmolLM2-135M-Instruct")
    qwen = Path(shutil.copytree(seeing_llm, "Qwen/Qwen3-VL-2B-Instruct"))
    (qwen / "chat_template.jinja").write_text(TEMPLATES["json"])
    write_contrastive(Path("google/siglip-base-patch16-224"), "Siglip")
    Path("someone/motion-lora").mkdir(parents=True)
    save_file(random_adapter(1), "someone/motion-lora/pytorch_lora_weights.safetensors")
    save_file(random_adapter(2), "style.safetensors")


def write_world_models(bimanual, transfer):
    for name, source in {"Bimanual": bimanual, "Transfer": transfer}.items():
        folder = Path(shutil.copytree(source, f"nvidia/Cosmos3-Nano-Sim-{name}"))
        width, height = smooth_frames(1)[0].size
        (folder / "omni_defaults.json").write_text(json.dumps({"world": {"height": height, "width": width}}))


def write_inputs():
    frames = smooth_frames(5)
    for folder in ("photos", "shots"):
        Path(folder).mkdir()
    for name in ("start", "first", "wrist", "left", "right", "photos/a"):
        frames[0].save(f"{name}.png")
    for name in ("start", "photo"):
        frames[0].save(f"{name}.jpg")
    for name in ("depth", "seg", "source", "seen", "street"):
        write_clip(f"{name}.mp4", frames)
    Path("path/to/ComfyUI/custom_nodes").mkdir(parents=True)
    Path("photos/a.txt").write_text("a pattern")
    Path("jobs.csv").write_text("prompt\na red cube\n")
    shutil.copytree(Path(__file__).parents[2] / "examples", "examples")
    Path("moves.json").write_text(json.dumps([[0.0] * 10] * 4))
    Path("caption.json").write_text(json.dumps({"subjects": ["a cube"]}))
    Path("shots/a.json").write_text(json.dumps({"prompt": "a cube"}))


class Reader:
    """Servers take a free port in place of their usual one, and last as long as the `stack`."""

    def __init__(self, stack):
        self.stack, self.names = stack, {}
        self.replacements = {'"cuda"': '"cpu"', '"sage"': '"native"', "$SLURM_ARRAY_TASK_ID": "1"}

    def follow(self, page):
        blocks = blocks_of(page)
        for language, text in blocks:
            if language in ("csv", "yaml"):
                Path(f"jobs.{language}").write_text(text)
        for language, text in blocks:
            if language == "python":
                self._run_python(self._adapted(text))
            elif language == "sh":
                for line in text.replace("\\\n", " ").splitlines():
                    self._run_command(*shlex.split(self._adapted(line), comments=True))

    def _adapted(self, text):
        for old, new in self.replacements.items():
            text = text.replace(old, new)
        return text

    def _run_python(self, code):
        if "Parallelism(" in code:
            Path("example.py").write_text(code)
            run_ranks(2, "example.py")
        else:
            exec(code, self.names)

    def _run_command(self, program, *words):
        if program == "torchrun":
            run_ranks(2, "omni_pipelines.apps.cli", *words[words.index("omni") + 1 :])
        elif program == "curl":
            subprocess.run(["curl", "--fail", "--silent", "--noproxy", "*", *words], check=True)
        elif program == "omni" and words[0] in _PORTS:
            self._start_server(*words)
        elif program == "omni" and words[0] == "tune-cache":
            main([*words, "--height", "32", "--width", "32"])  # At this size, nothing may meet its goal.
            assert Path("tuned/plot.png").exists()
        elif program == "omni":
            assert main([*words, *_SHORTER.get(words[0], "").split()]) == 0, words
        else:
            assert program in _RUN_ELSEWHERE

    def _start_server(self, command, *flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        process = self.stack.enter_context(omni(command, *flags, "--port", port))
        until(lambda: _is_listening(port) or not process.is_alive())
        assert process.is_alive(), process.said()
        self.replacements |= {f"{host}:{_PORTS[command]}": f"127.0.0.1:{port}" for host in ("localhost", "127.0.0.1")}


def _is_listening(port):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
