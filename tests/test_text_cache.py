"""The three states of `_gen_preprocess`."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from omni_models import Branch, Segment, TextCache
from omni_models.cosmos3 import positions
from tests.checkpoints import assert_close, assert_differs, seeded
from tests.tripwires import host_reads

TIMESTEP = torch.tensor([700.0])


def mask_of(lengths):
    return (torch.arange(12) < torch.tensor(lengths)[:, None]).long()


def make_branch(lengths=(9, 4), grid=(1, 3, 5), device="cpu"):
    ids = torch.randint(500, (len(lengths), 12), generator=seeded())
    latents = torch.randn(len(lengths), 6, *grid, generator=seeded())
    return Branch(ids.to(device), mask_of(lengths).to(device), (Segment(latents.to(device)),))


@pytest.fixture(params=["nano", "edge"])
def model(ours, request):
    return ours(request.param).transformer


@pytest.fixture
def work(model):
    """Names the expensive things as they happen."""
    done = []
    hook = model.text_layers[0].register_forward_hook(lambda *_: done.append("text tower"))
    build = positions._tables
    with mock.patch.object(positions, "_tables", lambda *args: done.append("rope") or build(*args)):
        yield done
    hook.remove()


def predict(model, branch):
    return model([branch], TIMESTEP)[0][0]


def test_a_miss_runs_the_text_tower_once_and_keeps_only_real_tokens(model, work):
    first, second = make_branch(), make_branch(lengths=(2, 4))
    model([first, second], TIMESTEP)
    assert work.count("text tower") == 1
    assert (first.cache.cached_kv.lengths, second.cache.cached_kv.lengths) == ((9, 4), (2, 4))
    assert [len(k) for k, _ in first.cache.cached_kv.layers] == [9 + 4 + 2] * 3  # the equal texts are stored once


def test_padding_and_neighbours_do_not_matter(model):
    branch = make_branch()
    alone = Branch(branch.text_ids[1:, :4], torch.ones(1, 4), (Segment(branch.segments[0].latents[1:]),))
    assert_close(predict(model, branch)[1:], predict(model, alone), 1e-5)


def test_stale_tables_without_kv_are_rebuilt(model):
    predict(model, other := make_branch(lengths=(3, 3)))
    branch = replace(make_branch(), cache=TextCache(None, other.cache.cached_freqs_gen))
    assert torch.equal(predict(model, branch), predict(model, make_branch()))


def test_kv_without_tables_rebuilds_only_rope(model, work):
    predict(model, small := make_branch())
    expected = predict(model, fresh := make_branch(grid=(2, 4, 4)))
    restored = replace(fresh, cache=TextCache(small.cache.cached_kv))
    work.clear()
    assert torch.equal(predict(model, restored), expected)
    assert work == ["rope"]
    assert restored.cache.cached_kv is small.cache.cached_kv
    assert all(map(torch.equal, restored.cache.cached_freqs_gen.rope, fresh.cache.cached_freqs_gen.rope))


@pytest.mark.parametrize("lengths", [(9, 5), (4, 9)])
def test_kv_of_other_lengths_is_refused_before_anything_is_built(model, work, lengths):
    predict(model, first := make_branch())
    kept = first.cache.cached_kv
    untouched, wrong = make_branch(), replace(first, text_mask=mask_of(lengths), cache=TextCache(kept))
    work.clear()
    with pytest.raises(ValueError, match="real lengths"):
        model([untouched, wrong], TIMESTEP)
    assert work == []
    assert wrong.cache.cached_kv is kept and wrong.cache.cached_freqs_gen is None
    assert untouched.cache == TextCache()


def test_a_full_hit_reads_nothing_and_rebuilds_nothing(model, work):
    branches = [make_branch(), make_branch(lengths=(2, 2))]
    watched = [tensor for branch in branches for tensor in (branch.text_ids, branch.text_mask)]
    with host_reads(*watched) as on_a_miss:
        expected = model(branches, TIMESTEP)
    before = [(branch.cache.cached_kv, branch.cache.cached_freqs_gen) for branch in branches]
    stored = [k.clone() for k, _ in before[0][0].layers]
    work.clear()
    with host_reads(*watched) as on_a_hit:
        actual = model(branches, TIMESTEP)
    assert {"cpu", "tolist", "_local_scalar_dense", "eq"} <= set(on_a_miss)  # the tripwires do trip
    assert on_a_hit == [] and work == []
    assert all(torch.equal(got[0], wanted[0]) for got, wanted in zip(actual, expected, strict=True))
    assert all(
        b.cache.cached_kv is kv and b.cache.cached_freqs_gen is rope
        for b, (kv, rope) in zip(branches, before, strict=True)
    )
    assert all(torch.equal(k, old) for (k, _), old in zip(before[0][0].layers, stored, strict=True))
    assert torch.equal(predict(model, replace(branches[0], text_ids=None, text_mask=None)), predict(model, branches[0]))


def test_tables_for_another_grid_of_the_same_size_are_refused(model):
    predict(model, wide := make_branch(grid=(1, 2, 4)))
    with pytest.raises(ValueError, match="other texts or segments"):
        predict(model, replace(make_branch(grid=(1, 4, 2)), cache=wide.cache))


@pytest.mark.parametrize(
    "mask",
    [mask_of((9, 0)), mask_of((9, 4)).flip(1), mask_of((9, 4)) * 2, mask_of((9,)), mask_of((9, 9)) - torch.eye(12)[3]],
)
def test_bad_masks(model, mask):
    with pytest.raises(ValueError, match="text_mask"):
        predict(model, replace(make_branch(), text_mask=mask))


def test_each_sample_may_have_its_own_timestep(model):
    both, late = (model([make_branch()], torch.tensor(times))[0][0] for times in ([700.0, 100.0], [100.0]))
    assert_close(both[1], late[1], 1e-5)
    assert_differs(both[0], late[0])


def test_the_last_text_layer_stops_at_its_keys_and_values(model):
    ran = []
    hooks = [
        module.register_forward_hook(lambda *_, name=name: ran.append(name))
        for name, module in model.text_layers[-1].named_children()
    ]
    predict(model, make_branch())
    for hook in hooks:
        hook.remove()
    assert [name for name in ran if name.endswith("proj")] == ["k_proj", "v_proj"]


def test_rope_and_time_stay_float32(pipe):
    model = pipe.transformer

    def observed():
        predict(model, branch := make_branch())
        return [*branch.cache.cached_freqs_gen.rope, model.time_embedder(TIMESTEP / 1000)]

    exact = observed()
    with torch.autocast("cpu", torch.bfloat16):
        assert all(map(torch.equal, observed(), exact))
    pipe.to(torch.bfloat16)
    assert model.dtype == model.proj_in.weight.dtype == torch.bfloat16
    assert all(map(torch.equal, observed(), exact))
