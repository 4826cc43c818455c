import json

from benchmarks import configs
from omni_pipelines.apps.cli import main


def test_info(capsys):
    assert main(["info", "--device", "cpu"]) == 0
    assert {"gated_silu: torch", "to_fp8: torch"} <= {line.strip() for line in capsys.readouterr().out.splitlines()}


def test_nano_fits_24_gib_by_the_estimate(tmp_path, capsys):
    for part, config in (("transformer", configs.NANO), ("vae", configs.VAE)):
        (tmp_path / part).mkdir()
        (tmp_path / part / "config.json").write_text(json.dumps(config))
    assert main(["info", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    heading, figures = said.splitlines()[-2:]
    assert "computed" in said and heading == "omni train, 832x480" and 16 < float(figures.split()[2]) <= 24
