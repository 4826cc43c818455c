import json

import pytest

from omni_pipelines import export_batch, render_batch
from tests.helpers.batches import SMALL, manifest, rows_of, write_rows
from tests.helpers.exports import names_in, read_tars
from tests.helpers.media import smooth_frames


@pytest.fixture
def sides(tmp_path):
    """For each seed, the values that a column has in "train" and in "test"."""

    def export(folder, column, seeds=range(4), split=0.5, **options):
        found = []
        for seed in seeds:
            export_batch(folder, tmp_path / "set", split=split, seed=seed, overwrite=True, progress=False, **options)
            splits = (read_tars(tmp_path / "set", name) for name in ("train", "test"))
            found.append(tuple(frozenset(sample["json"][column] for sample in split) for split in splits))
        return found

    return export


def test_a_prompt_stays_on_one_side_and_the_seed_decides_which(solids, sides):
    found = sides(solids, "prompt", seeds=[0, 1, 2, 0])
    assert all(len(train) == len(test) == 3 and not train & test for train, test in found)
    assert found[0] == found[3] and len(set(found)) == 3
    assert [tuple(map(len, sides(solids, "prompt", [0], share)[0])) for share in (0.01, 0.99)] == [(1, 5), (5, 1)]
    assert all(len(train) == len(test) == 1 for train, test in sides(solids, "shape", split_by="shape"))


def test_a_corrected_caption_does_not_move_its_sample(solids, tmp_path):
    export_batch(solids, tmp_path / "before", split=0.5)
    rows = rows_of(solids / "metadata.jsonl")
    write_rows(solids / "metadata.jsonl", [row | {"prompt": row["file_name"]} for row in rows])
    export_batch(solids, tmp_path / "after", split=0.5)
    assert names_in(tmp_path / "before", "test") == names_in(tmp_path / "after", "test")


def test_the_captions_that_were_upsampled_from_one_prompt_stay_together(solids, sides):
    entries = manifest(solids).values()
    for entry in entries:
        entry["job_prompt"] = entry["labels"]["colour"]
    (solids / "manifest.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    assert all(not train & test for train, test in sides(solids, "colour"))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_source_file_stays_on_one_side_with_all_that_was_made_from_it(nano, tmp_path, out, sides, is_old):
    def source(number):
        name = f"{number}.png" if is_old else f"{number}/same name.png"
        (tmp_path / name).parent.mkdir(exist_ok=True)
        smooth_frames(1, 32, 32, number)[0].save(tmp_path / name)
        return tmp_path / name

    edit = {"strength": 0.5, "mask": source(9), "grid": {"prompt": ["in fog", "in snow"]}, **SMALL, "steps": 2}
    jobs = [{"name": "first", "prompt": "a cube", "family": "first", **SMALL}]
    render_batch(jobs, out, nano, progress=False)
    jobs += [edit | {"image": source(number), "family": str(number)} for number in range(3)]
    render_batch([*jobs, edit | {"image": out / "first.png", "family": "first"}], out, nano, progress=False)
    if is_old:
        entries = [{key: x for key, x in entry.items() if key != "inputs"} for entry in manifest(out).values()]
        (out / "manifest.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    assert all(len(train) == len(test) == 2 and not train & test for train, test in sides(out, "family"))
    assert all(not train & test for train, test in sides(out, "prompt", [0], split_by="prompt"))


def test_what_cannot_be_split_is_refused(solids, out):
    with pytest.raises(ValueError, match=r"`split_by` is 'color', which .* It has file_name, prompt, seed, shape"):
        export_batch(solids, out, split=0.5, split_by="color")
    write_rows(solids / "metadata.jsonl", rows_of(solids / "metadata.jsonl")[:2])
    with pytest.raises(ValueError, match="All samples are linked by a source file or a prompt"):
        export_batch(solids, out, split=0.5)
    assert not out.exists()
