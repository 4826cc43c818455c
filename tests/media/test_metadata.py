from PIL import Image

from omni_pipelines import Cosmos3ImagePipeline


def test_pngs_carry_the_usual_parameters(tmp_path):
    result = Cosmos3ImagePipeline.from_pretrained("mini")(
        "ein Würfel 立", "blur", seed=3, num_inference_steps=2, guidance_scale=2
    )
    (path,) = result.save(tmp_path / "a.png")
    expected = "ein Würfel 立\nNegative prompt: blur\nSteps: 2, CFG scale: 2.0, Seed: 3, Size: 128x128, Model: mini"
    assert Image.open(path).text["parameters"] == expected
