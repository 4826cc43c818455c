"""The three states of `_gen_preprocess`."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from omni_models.cosmos3 import positions
from omni_models.cosmos3.inputs import Branch, Segment, TextCache
from omni_pipelines import SessionManager
from omni_pipelines.kv.state_adapter import Cosmos3StateAdapter
from tests.helpers.branches import TIMESTEP, make_branch, mask_of
from tests.helpers.checkpoints import assert_close, assert_differs
from tests.helpers.tripwires import host_reads


@pytest.fixture(params=["forward", "seacache"])
def run(request, model):
    """Both entries to the transformer."""
    if request.param == "forward":
        return lambda *branches: model(branches, TIMESTEP)
    return lambda *branches: model._gen_postprocess(
        model._gen_stack(model._gen_preprocess(branches, TIMESTEP)), branches
    )


def through_a_session(model, used, new):
    """`new`, with what a real session restores to it after a pass of `used`."""
    adapter = Cosmos3StateAdapter(SessionManager(), "alice", model, torch.device("cpu"))
    with adapter.pinned():
        adapter.restore(0, used)
        model([used], TIMESTEP)
        adapter.capture(0, used)
        adapter.restore(0, new)
    return new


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


def test_a_miss_reads_each_text_once_and_keeps_only_real_tokens(run, work):
    first, second = make_branch(), make_branch(lengths=(2, 4))
    run(first, second)
    assert work.count("text tower") == 3  # the two of four tokens are equal
    assert (first.cache.cached_kv.lengths, second.cache.cached_kv.lengths) == ((9, 4), (2, 4))
    assert [len(k) for k, _ in first.cache.cached_kv.layers] == [9 + 4] * 3


def test_padding_and_neighbours_do_not_matter(model):
    branch = make_branch()
    alone = Branch(branch.text_ids[1:, :4], torch.ones(1, 4), (Segment(branch.segments[0].latents[1:]),))
    assert_close(predict(model, branch)[1:], predict(model, alone), 1e-5)


def test_tables_without_kv_are_rebuilt_with_it(model, run, work):
    other_text = make_branch()
    other_text.text_ids[:, 0] += 1
    branch = through_a_session(model, other_text, make_branch())
    assert branch.cache.cached_kv is None and branch.cache.cached_freqs_gen is other_text.cache.cached_freqs_gen
    assert torch.equal(run(branch)[0][0], predict(model, make_branch()))
    assert branch.cache.cached_freqs_gen is not other_text.cache.cached_freqs_gen


def test_kv_without_tables_rebuilds_only_rope(model, run, work):
    expected = predict(model, fresh := make_branch(grid=(2, 4, 4)))
    restored = through_a_session(model, make_branch(), make_branch(grid=(2, 4, 4)))
    kept = restored.cache.cached_kv
    work.clear()
    assert torch.equal(run(restored)[0][0], expected)
    assert work == ["rope"] and restored.cache.cached_kv is kept
    assert all(map(torch.equal, restored.cache.cached_freqs_gen.rope, fresh.cache.cached_freqs_gen.rope))


@pytest.mark.parametrize("lengths", [(9, 5), (4, 9)])
def test_kv_of_other_lengths_is_refused_before_anything_is_built(model, run, work, lengths):
    restored = through_a_session(model, make_branch(grid=(1, 2, 2)), make_branch())
    kept = restored.cache.cached_kv
    untouched, wrong = make_branch(), replace(restored, text_mask=mask_of(lengths))
    work.clear()
    with pytest.raises(ValueError, match="real lengths"):
        run(untouched, wrong)
    assert work == []
    assert wrong.cache.cached_kv is kept and wrong.cache.cached_freqs_gen is None
    assert untouched.cache == TextCache()


def test_a_full_hit_reads_nothing_and_rebuilds_nothing(model, run, work):
    first = make_branch()
    with host_reads(first.text_ids, first.text_mask) as on_a_miss:
        expected = run(first)[0][0]
    branch = through_a_session(model, make_branch(), make_branch())
    kv, tables = branch.cache.cached_kv, branch.cache.cached_freqs_gen
    stored = [k.clone() for k, _ in kv.layers]
    work.clear()
    with host_reads(branch.text_ids, branch.text_mask) as on_a_hit:
        actual = run(branch)[0][0]
    assert {"cpu", "tolist", "_local_scalar_dense", "eq"} <= set(on_a_miss)  # the tripwires do trip
    assert on_a_hit == [] and work == [] and torch.equal(actual, expected)
    assert branch.cache.cached_kv is kv and branch.cache.cached_freqs_gen is tables
    assert all(torch.equal(k, old) for (k, _), old in zip(kv.layers, stored, strict=True))
    assert torch.equal(run(replace(branch, text_ids=None, text_mask=None))[0][0], expected)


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
        for name, module in model.text_layers[-1].named_modules()
    ]
    predict(model, make_branch())
    for hook in hooks:
        hook.remove()
    assert [name for name in ran if name.endswith("proj")] == ["self_attn.k_proj", "self_attn.v_proj"] * 2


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
