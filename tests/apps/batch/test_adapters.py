import pytest
from safetensors.torch import save_file

from omni_pipelines import load_jobs, read_metadata, render_batch
from tests.helpers.adapters import random_adapter
from tests.helpers.batches import manifest, pixels

CALL = {"prompt": "a red cube", "width": 32, "height": 32, "num_inference_steps": 2, "seed": 1}


@pytest.fixture
def adapters(tmp_path):
    folder = tmp_path / "my secret"
    folder.mkdir()
    for seed, name in enumerate("ab"):
        save_file(random_adapter(seed), folder / f"{name}.safetensors")
    return str(folder / "a.safetensors"), str(folder / "b.safetensors")


def test_jobs_equal_calls_with_their_adapters_and_each_is_loaded_once(pipe, adapters, out):
    a, b = adapters
    cells = {"1": b, "2": None, "3": f"{a}=0,5", "4": [b], "5": f"{a}=0.5; {b}", "6": {a: 0.5}, "7": "None"}
    pipe.load_lora_weights(random_adapter(2), "mine")
    pipe.set_adapters("mine", 0.7)
    before = pipe.transformer.adapters_in_effect()
    seen = []

    def note(transformer, _):
        if (loaded := len(transformer.adapter_origins)) not in seen[-1:]:
            seen.append(loaded)
        assert pipe.transformer.adapters_in_effect() == before

    hook = pipe.transformer.register_forward_pre_hook(note)
    jobs = [CALL | {"name": name, "lora": cell} for name, cell in cells.items()]
    assert render_batch(jobs, out, pipe, batch_size=1, progress=False).failed == {}
    hook.remove()
    assert seen == [1, 2, 3, 2]
    assert pipe.get_list_adapters() == {"transformer": ["mine"]}
    assert pipe.transformer.adapters_in_effect() == before

    (own,) = pipe(**CALL).images
    pipe.load_lora_weights(a, "a")
    pipe.load_lora_weights(b, "b")
    calls = {"1": {"b": 1}, "3": {"a": 0.5}, "4": {"b": 1}, "5": {"a": 0.5, "b": 1}, "6": {"a": 0.5}, "7": {}}
    expected = {name: pipe(**CALL, lora=lora).images[0] for name, lora in calls.items()} | {"2": own}
    assert len({image.tobytes() for image in expected.values()}) == 5
    for name, image in expected.items():
        assert abs(pixels(out / f"{name}.png") - pixels(image)).max() <= 1
    (recorded,) = read_metadata(out / "3.png")["adapters"]
    assert (recorded["source"], recorded["weight"]) == ("a.safetensors", 0.5)


def test_a_jobs_adapter_counts_by_content_and_its_folder_stays_private(pipe, adapters, run, out):
    a, b = adapters
    jobs = [CALL | {"name": "a", "lora": a}, CALL | {"name": "b", "lora": b}, CALL | {"name": "c"}]
    assert [run(jobs, pipe), run(jobs, pipe)] == ["abc", ""]
    save_file(random_adapter(5), b)
    assert run(jobs, pipe) == "b"
    save_file({"no.such.layer.lora_A.weight": next(iter(random_adapter(0).values()))}, a)
    assert run(jobs, pipe) == ""
    assert [entry["status"] for entry in manifest(out).values()] == ["failed", "done", "done"]
    assert not any(b"secret" in path.read_bytes() for path in out.iterdir())


def test_an_adapter_that_changes_during_the_run_fails_its_job(pipe, adapters, out):
    a, b = adapters
    jobs = [CALL | {"name": "plain"}, CALL | {"name": "a", "lora": a}, CALL | {"name": "b", "lora": b}]
    report = render_batch(jobs, out, pipe, progress=lambda _: save_file(random_adapter(5), b))
    assert list(report.failed) == ["b.png"]
    assert "changed during the batch" in report.failed["b.png"]


def test_disabled_and_fused_adapters_stay_as_they_are(pipe, adapters, out):
    pipe.load_lora_weights(random_adapter(2), "mine")
    pipe.disable_lora()
    assert render_batch(CALL | {"lora": adapters[0]}, out, pipe, progress=False).failed == {}
    assert (pipe.get_active_adapters(), pipe.transformer.adapters_in_effect()) == (["mine"], [])
    pipe.enable_lora()
    pipe.fuse_lora()
    (reason,) = render_batch(CALL | {"lora": adapters[1]}, out, pipe, progress=False).failed.values()
    assert "fused" in reason
    assert pipe.get_list_adapters() == {"transformer": ["mine"]}


def test_a_grid_of_adapters_shares_its_seed_and_faults_come_before_loading(adapters, tmp_path):
    file = tmp_path / "jobs.yaml"
    file.write_text("prompt: a\ngrid: {lora: [none, 'my secret\\a.safetensors', my secret/b.safetensors=2, me/style]}")
    jobs = load_jobs(file)
    assert [job.arguments["lora"] for job in jobs] == [{}, {adapters[0]: 1}, {adapters[1]: 2}, {"me/style": 1}]
    assert len({job.arguments["seed"] for job in jobs}) == 1
    assert load_jobs([job.as_row() for job in jobs]) == jobs

    file.write_text("[{prompt: a, lora: style}, {prompt: a, lora: my secret}, {prompt: a, lora: a/b; a/b=2}]")
    with pytest.raises(ValueError, match=r"no file or folder .*\n.*should hold one .*\n.*names an adapter twice"):
        load_jobs(file)
