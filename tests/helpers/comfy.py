"""A stand-in for the parts of ComfyUI that the nodes import, and a reader of its workflows.

tests/apps/comfyui/test_live.py holds the same behaviour against a real one.
"""

import json
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from omni_pipelines import Cosmos3ImagePipeline, Cosmos3VideoPipeline
from omni_pipelines.apps.comfyui.install import WORKFLOWS
from tests.helpers.checkpoints import quiet

_PACKAGE = "omni_pipelines.apps.comfyui"


class Interrupted(BaseException):
    pass


class ModelPatcher:
    def __init__(self, model, load_device, offload_device):
        self.model, self.load_device, self.offload_device, self.size = model, load_device, offload_device, 0
        model.device = offload_device


class Comfy:
    """It serves as `folder_paths` and `comfy.model_management`, and records what the nodes report."""

    def __init__(self, models_dir, device):
        self.models_dir, self.device = str(models_dir), torch.device(device)
        self.args = SimpleNamespace(preview_method="none", preview_size=512)
        self.folders, self.loaded, self.rooms, self.updates = {}, [], [], []
        self.is_interrupted = False
        self.on_update = lambda: None
        self.total_memory, self.reserved_memory = 2**40, 0

    def add_model_folder_path(self, name, path):
        self.folders.setdefault(name, []).append(path)

    def get_folder_paths(self, name):
        return self.folders[name]

    def get_filename_list(self, name):
        return sorted(path.name for path in Path(self.models_dir, name).glob("*"))

    def get_full_path_or_raise(self, folder, name):
        return str(Path(self.models_dir, folder, name).resolve(strict=True))

    def get_torch_device(self):
        return self.device

    def get_total_memory(self, device):
        return self.total_memory

    def extra_reserved_memory(self):
        return self.reserved_memory

    def load_models_gpu(self, patchers, memory_required):
        (patcher,) = patchers
        self.rooms.append((patcher.size - patcher.loaded_size(), memory_required))
        patcher.partially_load(patcher.load_device, 1e32, force_patch_weights=False)
        self.loaded.append(patcher)

    def unload_all_models(self):
        while self.loaded:
            patcher = self.loaded.pop()
            assert patcher.partially_unload(patcher.offload_device, 1) == 0
            patcher.unpatch_model(patcher.offload_device, unpatch_weights=True)

    def processing_interrupted(self):
        return self.is_interrupted

    def throw_exception_if_processing_interrupted(self):
        if self.is_interrupted:
            self.is_interrupted = False
            raise Interrupted

    def progress_bar(self, total):
        def update_absolute(value, preview):
            self.throw_exception_if_processing_interrupted()
            bar.current = value
            self.updates.append((value, total, preview))
            self.on_update()

        bar = SimpleNamespace(current=0, update_absolute=update_absolute)
        return bar

    def node(self, name):
        return import_module(f"{_PACKAGE}.nodes").NODE_CLASS_MAPPINGS[f"OmniCosmos3{name}"]

    def run(self, name, /, **given):
        """Runs a node as ComfyUI does, with each widget at its default. One output comes alone."""
        node = self.node(name)
        declared = node.INPUT_TYPES()
        assert given.keys() <= {*declared["required"], *declared.get("optional", ())}
        for key, (kind, options) in declared["required"].items():
            if key not in given:
                given[key] = options["default"] if "default" in options else kind[0]
            assert isinstance(kind, str) or given[key] in kind
        with torch.inference_mode():
            outputs = getattr(node(), node.FUNCTION)(**given)
        assert len(outputs) == len(node.RETURN_TYPES)
        return outputs if len(outputs) > 1 else outputs[0]


@contextmanager
def comfyui(models_dir, device="cpu"):
    comfy = Comfy(models_dir, device)
    modules = {
        "folder_paths": comfy,
        "comfy": SimpleNamespace(model_management=comfy),
        "comfy.cli_args": SimpleNamespace(args=comfy.args, LatentPreviewMethod=SimpleNamespace(NoPreviews="none")),
        "comfy.model_patcher": SimpleNamespace(ModelPatcher=ModelPatcher),
        "comfy.utils": SimpleNamespace(ProgressBar=comfy.progress_bar),
    }
    sys.modules.update(modules)
    try:
        yield comfy
    finally:
        for name in modules:
            del sys.modules[name]
        for name in ("files", "model", "nodes", "patcher", "progress"):  # They hold this stand-in.
            sys.modules.pop(f"{_PACKAGE}.{name}", None)
            vars(sys.modules[_PACKAGE]).pop(name, None)


def as_image(images):
    """As ComfyUI's Load Image gives it."""
    return torch.from_numpy(np.stack(images).astype(np.float32) / 255)


def saved_pixels(image):
    """As ComfyUI's Save Image writes them."""
    return np.clip(255.0 * image.numpy(), 0, 255).astype(np.uint8)


def read_workflow(name):
    return json.loads((WORKFLOWS / f"cosmos3-{name}.json").read_text())


def as_prompt(workflow):
    """The graph that the front end posts to /prompt."""
    sources = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        inputs = dict(node["widgets_values_named"])
        inputs.pop("control_after_generate", None)
        inputs |= {socket["name"]: sources[socket["link"]] for socket in node["inputs"] if socket["link"]}
        if node["type"] != "Note":
            prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt


def library_results(name):
    """What the example workflow should make, by the id of the node that makes it."""
    images = quiet(Cosmos3ImagePipeline.from_pretrained("mini"))
    if name == "video":
        videos = Cosmos3VideoPipeline.from_pipe(images)
        first = videos("a blue sphere moving right on a wooden table", seed=1, flow_shift=3)
        longer = videos.extend(first, "a blue sphere moving left on a wooden table", num_frames=7, seed=2)
        return {"4": longer.frames[0]}
    first = images("a red cube on the left", seed=1, upsample=True).images
    mask = np.zeros((128, 128), bool)
    mask[48:, 70:] = True
    second = images("a red cube on the left and a green cone on the right", image=first, mask_image=mask, seed=2).images
    return {"3": first, "8": second}
