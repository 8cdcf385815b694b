import itertools
import json
from collections import Counter

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from toys import BACKENDS, Counting, Jitter, Listed, ids, run

import datapipe as dp
from datapipe.readers import NumpyReader

SIZES = (13, 6, 3)


def member(number, size):
    """Sample i of member m has the id 100 m + i, and a shape of that member's own."""
    return Listed([{"id": np.int64(100 * number + i), "u": np.ones((2,) * (number + 1), "f4")} for i in range(size)])


def make(order, batch_size=4, sizes=SIZES, **options):
    mixed = dp.MultiDataset(*itertools.starmap(member, enumerate(sizes)))
    return dp.DataLoader(mixed, batch_size, shuffle=order, **options)


def all_ids(sizes=SIZES):
    return [100 * number + i for number, size in enumerate(sizes) for i in range(size)]


def steps_of(order, batch_size, world_size, state=None, **options):
    """For each step, the ids on all ranks without the repeats that even them out."""
    ranks = [
        make(order, batch_size, rank=r, world_size=world_size, mask_key="real", **options) for r in range(world_size)
    ]
    for loader in ranks if state else ():
        loader.load_state_dict(state)
    steps = list(zip(*ranks, strict=True))
    for step in steps:
        assert len({len(batch) for batch in step}) == 1
        sources = {int(index) for batch in step for index in batch["dataset_index"]}
        assert len(sources) == 1 and sources == {index // 100 for index in ids(step)}
    return [sorted(ids(batch[batch["real"]] for batch in step)) for step in steps]


def test_members_get_steps_by_their_shares_and_run_through_their_own_reshuffled_passes():
    loader = make(dp.BySource([2, 1, 1]), steps_per_epoch=520)
    batches = [*loader, *loader]
    counts = Counter(int(batch["dataset_index"][0]) for batch in batches[:1024])
    assert counts == {0: 512, 1: 256, 2: 256} and {len(batch) for batch in batches} == {4}
    assert len({tuple(int(b["dataset_index"][0]) for b in batches[at : at + 8]) for at in range(0, 80, 8)}) > 5
    for number, size in enumerate(SIZES):
        own = [index % 100 for index in ids(batches) if index // 100 == number]
        passes = [tuple(own[at : at + size]) for at in range(0, len(own) - size, size)]
        assert all(sorted(one) == list(range(size)) for one in passes) and len(set(passes)) > 5


def test_the_default_shares_are_the_sizes_and_a_share_of_zero_is_never_drawn():
    for shares, wanted in [(None, np.array(SIZES) / 22), (np.array([0, 0.5, 1.5]), [0, 0.25, 0.75])]:
        plan = make(dp.BySource(shares), 1, steps_per_epoch=5000)._plan
        drawn = np.searchsorted([13, 19], [task.keys.indices[0] for task in plan.tasks(plan.start(0))], "right")
        assert np.bincount(drawn) / 5000 == pytest.approx(wanted, rel=0.03)


def test_shares_without_steps_per_epoch_give_slices_of_the_same_series():
    order = dp.BySource([1, 1, 2])
    plain, endless = make(order), make(order, steps_per_epoch=18)
    assert len(plain) == 6 and ids([*plain, *plain, *plain]) == ids(endless)


def test_a_far_epoch_starts_at_once():
    loader = make(dp.BySource([2, 1, 1]), steps_per_epoch=3)
    loader.set_epoch(10**12)
    assert len(ids(loader)) == 12


def test_a_sample_that_comes_twice_in_an_epoch_draws_anew():
    mixed = dp.MultiDataset(Counting(2), Counting(3))
    for order, steps in [(dp.BySource([1, 1]), None), (dp.BySource(), 9), (dp.BySource(shuffle=False), 9)]:
        draws = torch.cat([b["draw"] for b in dp.DataLoader(mixed, 4, shuffle=order, steps_per_epoch=steps)])
        assert len(draws.unique()) == len(draws) >= 8


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=3).filter(any), st.integers(1, 3), st.integers(1, 3), st.booleans()
)
def test_a_plain_epoch_has_every_sample_once_on_any_ranks(sizes, batch_size, world_size, shuffle):
    order = dp.BySource(shuffle=shuffle)
    steps = steps_of(order, batch_size, world_size, sizes=sizes)
    assert sorted(itertools.chain(*steps)) == all_ids(sizes)
    assert steps == steps_of(order, batch_size * world_size, 1, sizes=sizes)
    assert len(steps) == len(make(order, batch_size * world_size, sizes))


def test_without_shuffle_members_come_in_turn_and_each_ends_with_a_short_step():
    loader = make(dp.BySource(shuffle=False))
    assert [len(batch) for batch in loader] == [4, 4, 4, 1, 4, 2, 3] and ids(loader) == all_ids()
    assert list(loader.sampler) == list(range(22)) and len(loader.sampler) == 22
    dropping = make(dp.BySource(shuffle=False), 3, drop_last=True)
    assert ids(dropping) == [index for index in all_ids() if index != 12]


def test_a_plain_epoch_is_shuffled_anew():
    loader = make(dp.BySource(), 2)
    first, second = ([int(batch["dataset_index"][0]) for batch in loader] for _ in range(2))
    assert sorted(first) == sorted(second) and sorted(first) != first != second


@pytest.mark.parametrize(
    ("order", "options"),
    [(dp.BySource([2, 1, 1]), {"steps_per_epoch": 7}), (dp.BySource([1, 1, 1]), {}), (dp.BySource(), {})],
)
def test_a_state_resumes_on_other_ranks_and_refuses_another_product(order, options):
    saver = make(order, 3, rank=1, world_size=2, **options)
    list(itertools.islice(saver, 2))
    state = json.loads(json.dumps(saver.state_dict()))
    assert steps_of(order, 2, 3, state, **options) == steps_of(order, 6, 1, **options)[2:]
    with pytest.raises(dp.DataError, match=r"batch_size \* world_size, which is 6 there and 4 here"):
        make(order, 4, **options).load_state_dict(state)
    with pytest.raises(dp.DataError, match="another dataset or order"):
        make(order, 6, (12, 7, 3), **options).load_state_dict(state)
    with pytest.raises(dp.DataError, match="not the start of a step"):
        make(order, 6, **options).load_state_dict(state | {"position": 7})


def from_globals(data):
    return data.set("global", torch.rand(data.batch_size))


def test_a_batch_takes_its_members_batch_transforms_and_then_the_mixes():
    def mixed(stage):
        own = [dp.Dataset(member(0, 5), **{stage: [dp.Scale(["u"], 3.0), Jitter()]}), member(1, 4)]
        return dp.MultiDataset(*own, batch_transforms=[dp.Translate(["u"], 1.0), dp.Purge(drop_only=["id"])])

    on_device, on_host = mixed("batch_transforms"), mixed("transforms")
    order = dp.BySource(shuffle=False)
    batches = list(dp.DataLoader(on_device, 3, shuffle=order))
    assert [(b["dataset_index"][0], b["u"].mean()) for b in batches] == [(0, 4), (0, 4), (1, 2), (1, 2)]
    assert run(batches) == run(dp.DataLoader(on_host, 3, shuffle=order))
    assert run(data for data, _ in on_device) == run(data for data, _ in on_host)
    assert dp.compute_stats(dp.MultiDataset(on_device.datasets[0]), ["u"])["u"].mean == 3


def test_a_members_own_function_gets_seeded_global_generators_and_may_drop_dataset_index():
    mixed = dp.MultiDataset(
        dp.Dataset(Counting(4), batch_transforms=[from_globals, lambda data: data.select("global")])
    )
    first, second = (run(dp.DataLoader(mixed, 2, shuffle=dp.BySource())) for _ in range(2))
    assert first == second and first[0].keys() == {"global", "dataset_index"}


@pytest.mark.parametrize(("backend", "workers"), BACKENDS)
def test_every_backend_reads_a_member_as_one_batch(tmp_path, backend, workers):
    for number, size in enumerate(SIZES):
        np.savez(tmp_path / f"{number}.npz", id=100 * number + np.arange(size), u=np.ones((size, number + 1)))
    mixed = dp.MultiDataset(*(NumpyReader(tmp_path / f"{number}.npz") for number in range(3)))
    with dp.DataLoader(mixed, 4, shuffle=dp.BySource(), backend=backend, num_workers=workers) as loader:
        batches = list(loader)
    assert ids(batches) == ids(make(dp.BySource())) and loader.stats.unbatched == 0
    assert all((batch["dataset_index"] == batch["id"] // 100).all() for batch in batches)


def test_a_substitute_comes_from_the_same_member():
    broken = member(1, 6)
    broken.samples[2] = None
    loader = dp.DataLoader(dp.MultiDataset(member(0, 50), broken), 3, shuffle=dp.BySource(), on_error="replace")
    assert sum(index >= 100 for index in ids(loader)) == 6 and loader.stats.replaced == 1


def test_a_split_of_a_mix_and_torchs_concatenation_keep_their_members_apart():
    members = list(itertools.starmap(member, enumerate(SIZES)))
    part = dp.split(dp.MultiDataset(*members).reader, {"a": 0.7, "b": 0.3})["a"]
    for source in (part, torch.utils.data.ConcatDataset(members)):
        batches = list(dp.DataLoader(source, 4, shuffle=dp.BySource()))
        assert len(set(ids(batches))) == len(source)
        assert all((batch["dataset_index"] == batch["id"] // 100).all() for batch in batches)


def test_the_batch_size_that_is_found_fits_every_member():
    def step(batch):
        if batch["u"].numel() > 40:
            raise torch.OutOfMemoryError

    assert dp.find_batch_size(step, make(dp.BySource([1000, 1, 1])), margin=0, max_batch_size=32) == 5


@pytest.mark.parametrize("text", ["{shares: [2, 1, 1]}", "{_target_: datapipe.BySource, shares: [2, 1, 1]}"])
def test_the_order_comes_from_a_config(text):
    config = instantiate(OmegaConf.create(f"shuffle: {text}"))
    assert ids(make(config.shuffle)) == ids(make(dp.BySource([2, 1, 1])))


@pytest.mark.parametrize("order", [dp.BySource([2, 1, 1]), dp.BySource(), dp.BySource(shuffle=False)])
def test_a_spec_keeps_the_order_through_yaml_and_validates_member_by_member(order):
    spec = dp.LoaderSpec.from_yaml(dp.LoaderSpec(batch_size=4, shuffle=order).to_yaml())
    reader = make(order).dataset.reader
    with dp.DataSpec(reader, val_source=reader, loader=spec).build() as loaders:
        assert ids(loaders.train) == ids(make(order)) and ids(loaders.val) == all_ids()


def with_own(transform):
    return dp.MultiDataset(Counting(), dp.Dataset(Counting(), batch_transforms=transform))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        *[(lambda s=s: dp.BySource(s), "must be a list of numbers") for s in ([0, 0], [1, -1], [np.nan], 2, ["1"], [])],
        (lambda: dp.BySource([1, 1], shuffle=False), "takes no shares"),
        (lambda: dp.BySource(shuffle="false"), "true or false"),
        (lambda: make(dp.BySource([1, 1])), "2 shares for 3 datasets"),
        (lambda: make(dp.BySource([1, 1]), sizes=(3, 0)), "dataset 1 has no samples"),
        (lambda: make(dp.BySource(), drop_last=True), "leaves no batch of dataset 2: it has 3 samples"),
        (lambda: dp.DataLoader(Counting(), shuffle=dp.BySource()), "one member of a MultiDataset"),
        (lambda: dp.DataLoader(with_own(Jitter()), shuffle=True), r"Pass shuffle=BySource\(\)"),
        (lambda: dp.DataLoader(with_own(dp.Scale(["rwo"], 2)), shuffle=dp.BySource()), "Did you mean 'row'"),
        (lambda: dp.MultiDataset(with_own(Jitter())), "a mix whose members have batch_transforms"),
        (lambda: dp.split(with_own(Jitter()).reader, {"a": 1}), "would lose its members' batch_transforms"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(build, message):
    with pytest.raises(dp.DataError, match=message):
        build()


def test_a_batch_of_members_that_differ_in_shape_is_an_error_that_names_this_order(tmp_path):
    for length in (2, 3):
        np.save(tmp_path / f"{length}.npy", np.zeros((1, length)))
    with pytest.raises(dp.DataError, match=r"several shapes.*shuffle=BySource\(\)"):
        list(dp.DataLoader(dp.MultiDataset(tmp_path / "2.npy", tmp_path / "3.npy"), 2))
