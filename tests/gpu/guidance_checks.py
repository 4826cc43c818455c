"""Guiders on CUDA, against the CPU."""

import pytest

from tests.gpu import IS_PRETEND
from tests.gpu.counts import logged
from tests.gpu.pipeline_checks import IMAGE, never_waiting
from tests.helpers.checkpoints import assert_close, load
from tests.helpers.guiders import GUIDERS, SKIP_LAYER

pytestmark = pytest.mark.filterwarnings("error:The Triton", "error:A CUDA graph", "ignore:.*is not made for")
LATENT = IMAGE | {"output_type": "latent"}


@pytest.mark.parametrize("name", [name for name in GUIDERS if name not in ("skip-layer", "projected by frame")])
def test_a_guider_waits_for_the_host_only_for_an_svd(ours, folder_of, name):
    pipe, arguments = load(folder_of("nano"), device_map="cuda"), LATENT | {"guider": GUIDERS[name]()}
    actual = pipe(**arguments) if name == "tangential" else never_waiting(pipe, **arguments)
    assert_close(actual.images, ours("nano")(**arguments).images)


def test_each_set_of_skipped_layers_has_a_graph_of_its_own(ours, folder_of):
    pipe = load(folder_of("nano"), device_map="cuda", cuda_graphs=True)
    for layers in ([1], [0, 2]):
        guider = SKIP_LAYER(guidance_scale=1, skip_layer_guidance_layers=layers, skip_layer_guidance_stop=1)
        pipe(**LATENT, guider=guider)  # It records the graphs.
        with logged() as launches:
            actual = never_waiting(pipe, **LATENT, guider=guider)
        assert_close(actual.images, ours("nano")(**LATENT, guider=guider).images)
        assert launches["graph"] == 3 + 2 or not IS_PRETEND
