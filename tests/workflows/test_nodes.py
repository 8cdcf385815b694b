import gc
import json

import numpy as np
import pytest
import torch
import torchdata.nodes as tn
from toys import Counting, run

import datapipe as dp
from datapipe import nodes


@pytest.fixture
def ndd():
    import dali_checks  # noqa: F401
    from nvidia.dali.experimental import dynamic

    return dynamic


@pytest.fixture
def files(tmp_path):
    """File i holds the byte i, and has the label i."""
    for number in range(10):
        (tmp_path / f"{number}.bin").write_bytes(bytes([number]))
    return {"files": [str(tmp_path / f"{number}.bin") for number in range(10)], "labels": list(range(10))}


@pytest.fixture(
    params=[
        None,
        {"random_shuffle": True},
        {"shuffle_after_epoch": True},
        {"random_shuffle": True, "enable_checkpointing": False},
    ],
    ids=str,
)
def reader(request, files):
    """Makes a node over ten shuffled samples whose "data" is their number."""
    if request.param is None:
        return lambda **options: nodes.Reader(Counting(), output_names={"data": "id"}, shuffle=True, **options)
    kind = request.getfixturevalue("ndd").readers.File
    return lambda **options: nodes.Reader(kind, **files, **request.param, **options)


def graph(reader):
    return tn.Loader(tn.Prefetcher(nodes.ToTorch(nodes.DictMapper(reader, lambda data: data + 100)), 3))


def numbers(batches):
    return [(batch[0].reshape(-1) - 100).tolist() for batch in batches]


def test_each_epoch_has_each_sample_once_even_after_a_break(reader):
    loader = graph(reader(batch_size=4))
    first = numbers(loader)
    next(iter(loader))
    third = numbers(loader)
    for epoch in (first, third):
        assert list(map(len, epoch)) == [4, 4, 2] and sorted(np.concatenate(epoch)) == list(range(10))
    assert first != third
    node = reader(batch_size=4)
    node.set_epoch(2)
    assert numbers(graph(node)) == third


def test_a_state_saved_behind_a_prefetcher_resumes_with_the_very_next_batch(reader):
    saver = graph(reader(batch_size=4))
    list(saver)
    states, batches = zip(*((json.dumps(saver.state_dict()), batch) for batch in saver), strict=True)
    following = numbers(saver)
    for done, state in enumerate(states, 1):
        resumed = graph(reader(batch_size=4))
        resumed.load_state_dict(json.loads(state))
        if done < len(batches):
            assert numbers(resumed) == numbers(batches[done:])
        assert numbers(resumed) == following


def test_no_batch_size_gives_single_samples(reader):
    node = reader(batch_size=None)
    assert sorted(number for (number,) in numbers(graph(node))) == list(range(10))
    assert node.get_metadata()["epoch_size"] == 10


def test_a_state_from_another_seed_is_refused(reader):
    with pytest.raises(dp.DataError, match="seed is 0 there and 1 here"):
        reader(batch_size=4, seed=1).reset(reader(batch_size=4).state_dict())


def test_a_dali_readers_shards_share_each_epoch_and_name_two_outputs(ndd, files):
    shards = [nodes.Reader(ndd.readers.File, batch_size=3, num_shards=3, shard_id=n, **files) for n in range(3)]
    loaders = [tn.Loader(nodes.ToTorch(shard, as_tensordict=True)) for shard in shards]
    for _ in range(2):
        batches = [batch for loader in loaders for batch in loader]
        assert all(batch["data"].int().equal(batch["label"]) and batch.batch_dims == 1 for batch in batches)
        assert sorted(torch.cat(batches)["label"].reshape(-1).tolist()) == list(range(10))


def test_a_graph_gives_the_loaders_batches_as_tensordicts():
    node = tn.Mapper(nodes.Reader(Counting, size=7, batch_size=3, shuffle=True, seed=4), lambda batch: batch)
    loader = tn.Loader(nodes.ToTorch(node, as_tensordict=True))
    plain = dp.DataLoader(Counting(7), 3, shuffle=True, seed=4)
    assert (run(loader), run(loader)) == (run(plain), run(plain))


def test_they_compose_with_dalis_own_nodes(ndd, files):
    own = ndd.pytorch.nodes
    ours = nodes.Reader(Counting(), batch_size=5, output_names={"data": "id"}, as_dali=True)
    theirs = own.Reader(ndd.readers.File, batch_size=5, **files)
    mixed = tn.Loader(own.ToTorch(own.DictMapper(ours, lambda data: data + 100)))
    assert numbers(mixed) == numbers(graph(theirs)) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    with pytest.raises(dp.DataError, match="save none"):
        mixed.load_state_dict(mixed.state_dict())
        iter(mixed)


def test_ragged_dali_batches_and_wrong_names_are_errors(ndd, files):
    with open(files["files"][1], "ab") as file:
        file.write(b"more")
    with pytest.raises(dp.DataError, match="'data' has several shapes"):
        next(nodes.ToTorch(nodes.Reader(ndd.readers.File, batch_size=2, **files)))
    with pytest.raises(dp.DataError, match="has 2 outputs"):
        nodes.Reader(ndd.readers.File, batch_size=2, output_names=["only"], **files)


def test_a_mapper_neither_ends_an_epoch_nor_misses_a_key_silently():
    source = nodes.Reader(Counting(), batch_size=2)
    with pytest.raises(RuntimeError, match="StopIteration"):
        next(nodes.DictMapper(source, lambda _: next(iter(())), "id"))
    with pytest.raises(dp.DataError, match="'data' is not a field"):
        next(nodes.DictMapper(source, abs))


def test_workers_can_be_forked_beside_a_live_dali_graph_and_a_discarded_one(ndd, files):
    live, discarded = (graph(nodes.Reader(ndd.readers.File, batch_size=1, **files)) for _ in range(2))
    next(iter(live))
    list(discarded)
    del discarded
    options = {"backend": dp.TorchLoader("fork"), "num_workers": 1, "timeout": 20}
    with dp.DataLoader(Counting(), 5, collate_fn=lambda samples: gc.collect() * 0 + len(samples), **options) as loader:
        assert list(loader) == [5, 5]


def test_a_chosen_epoch_survives_a_prefetcher_that_still_reads_the_last_one(reader):
    node, wanted = reader(batch_size=4), reader(batch_size=4)
    node.reset()
    node.set_epoch(5)
    next(node)  # As the thread of a Prefetcher does after a break.
    wanted.set_epoch(5)
    assert numbers(graph(node)) == numbers(graph(wanted))


def test_a_state_saved_after_set_epoch_resumes_with_that_whole_epoch(reader):
    node = reader(batch_size=4)
    saver = tn.Loader(nodes.ToTorch(node))
    list(saver)
    node.set_epoch(5)
    resumed = tn.Loader(nodes.ToTorch(reader(batch_size=4)))
    resumed.load_state_dict(saver.state_dict())
    assert numbers(resumed) == numbers(saver)


@pytest.mark.parametrize(("chosen", "following"), [(0, 2), (1, 2), (5, 5)])
def test_a_loaded_state_overrides_set_epoch_unless_it_is_from_an_earlier_epoch(chosen, following):
    saver, resumed = (nodes.Reader(Counting(), batch_size=4) for _ in range(2))
    saver.set_epoch(1)
    saver.reset()
    next(saver)
    resumed.set_epoch(chosen)
    resumed.reset(saver.state_dict())
    assert next(resumed)["id"].tolist() == [4, 5, 6, 7]
    resumed.reset()
    assert resumed.state_dict()["epoch"] == following
