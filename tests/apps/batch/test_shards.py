import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from omni_pipelines import render_batch
from tests.helpers.batches import (
    GRID,
    SMALL,
    files_in,
    manifest,
    pixels,
)


@pytest.mark.parametrize("how", ["one folder at once", "merged"])
def test_shards_make_what_a_whole_run_makes(nano, tmp_path, how):
    jobs, out = [GRID, {"prompt": "a cube", "count": 4, **SMALL}], tmp_path / "out"
    render_batch(jobs, tmp_path / "whole", nano)
    all_running = Barrier(3)

    def run(number):
        def meet(result):
            if result.done == 1:
                all_running.wait(60)

        folder = tmp_path / str(number) if how == "merged" else out
        return len(render_batch(jobs, folder, nano, shard=f"{number}/3", batch_size=2, progress=meet).rendered)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, (1, 2, 3))) == [6, 5, 5]
    if how == "merged":
        for number in "123":
            shutil.copytree(tmp_path / number, out, dirs_exist_ok=True)
        assert not render_batch(jobs, out, nano).rendered
        assert not list(out.glob("manifest.shard*"))
    assert files_in(out) == files_in(tmp_path / "whole") == sorted(manifest(out))
    assert all(abs(pixels(out / name) - pixels(tmp_path / "whole" / name)).max() <= 1 for name in files_in(out))
    assert (out / "metadata.jsonl").read_text() == (tmp_path / "whole/metadata.jsonl").read_text()


@pytest.mark.parametrize("rival", [None, "1/2", "2/3"])
def test_only_the_other_shards_of_its_split_may_run_beside_a_shard(nano, tmp_path, rival):
    def start_rival(_):
        with pytest.raises(OSError, match="Another run"):
            render_batch(GRID, tmp_path, nano, shard=rival)

    assert render_batch(GRID, tmp_path, nano, shard=(1, 2), progress=start_rival).rendered
    for wrong in ("0/3", "4/3", "2"):
        with pytest.raises(ValueError, match="from 1 to N"):
            render_batch(GRID, tmp_path, nano, shard=wrong)
