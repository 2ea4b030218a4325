"""Streams, samplers, packing and mixing: on replicas in this process, and under real clusters."""

import os
import random
import sys
from collections import Counter
from functools import partial
from itertools import chain

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import streams
from cluster import HERE, assert_one_worker_was_replaced, train
from flockstep import UsageError, data
from flockstep._worker import codec
from flockstep._worker.feed.kinds import source
from flockstep._worker.feed.source import Order, Setting
from streams import SAMPLES, SHARDS

SETTING = Setting(True, batch_size=25, micro_batches=3, seed=1, shuffle=True, is_synchronous=True)
KINDS = {
    "hugging face": streams.hugging_face,
    "hugging face on json": partial(streams.hugging_face, "*.jsonl.gz"),
    "stateful": streams.Counting,
    "shards": partial(data.Stream, streams.shard, shards=len(SHARDS), block=60),
    "mixed pipeline": lambda: data.Mixed([streams.sharded("*.parquet", data.Parquet())], [1]),
}


@pytest.fixture(autouse=True)
def files(as_a_user, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, sys.path)))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    streams.write(tmp_path)


def replica(make, state=None, step=0):
    found = source("train", make(), list, SETTING)
    found.identity(2)
    found.load_state_dict(state and codec.loads(state), step)
    return found


def stored(replica):
    return codec.dumps(replica.state_dict(), "state")


def load(replica, step, index):
    return replica.load(replica.placed(Order(step, 0, step, (), index), is_due=True))


def drive(make, steps, *, replicas=1, skipped=()):
    """Each step's samples. Several replicas get any micro-batch, and are replaced now and then."""
    rng, flock, samples = random.Random(0), [replica(make) for _ in range(replicas)], []
    for step in range(1, steps + 1):
        loaded = [load(rng.choice(flock), step, index) for index in range(SETTING.micro_batches)]
        samples.append([sample for one in loaded for sample in one.batch or ()])
        if step not in skipped:
            for one in flock:
                one.commit(step, [codec.loads(codec.dumps(one.note, "note")) for one in loaded])
        if replicas > 1 and step % 4 == 0:
            flock[rng.randrange(replicas)] = replica(make, stored(flock[0]), step)
    return samples, flock[0]


def numbers(steps):
    return [int(x["x"] if isinstance(x, dict) else x) for x in chain(*steps)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_has_each_sample_once_on_any_replicas(kind):
    alone, _ = drive(KINDS[kind], 50)
    first, second = (numbers(alone)[at : at + SAMPLES] for at in (0, SAMPLES))
    assert sorted(first) == sorted(second) == list(range(SAMPLES))
    assert second != first != sorted(first)
    assert drive(KINDS[kind], 50, replicas=3, skipped=(7, 8, 21))[0] == alone


def interleaved():
    import datasets

    return datasets.interleave_datasets([streams.hugging_face("*.jsonl.gz")] * 2)


def test_a_stage_that_needs_the_whole_stream_gets_it():
    def make():
        return streams.hugging_face().filter(lambda _, n: n > 99, with_indices=True)

    expected = sorted(numbers([make()]))
    assert sorted(numbers(drive(make, 30, replicas=2)[0])[: len(expected)]) == expected


def test_what_a_batched_map_draws_is_the_same_after_a_resume():
    def make():
        def rarely(batch):
            return {"y": [random.random() < 0.02 for _ in batch["x"]]}

        return streams.hugging_face().map(rarely, batched=True)

    assert drive(make, 25, replicas=3)[0] == drive(make, 25)[0]


def test_a_stream_s_identity_has_the_sizes_of_its_files(tmp_path):
    before = replica(KINDS["hugging face"]).identity(2)
    (tmp_path / "1.parquet").write_bytes((tmp_path / "2.parquet").read_bytes())
    assert replica(KINDS["hugging face"]).identity(2) != before


@pytest.mark.parametrize("kind", ["hugging face", "stateful"])
def test_a_resume_does_not_read_what_came_before(kind):
    samples, _ = drive(KINDS[kind], 19)
    resumed = replica(KINDS[kind], stored(drive(KINDS[kind], 18)[1]), 18)
    streams.read.clear()
    assert [x for index in range(3) for x in load(resumed, 19, index).batch or ()] == samples[-1]
    assert len(set(streams.read) & set(numbers(samples[:10]))) < SAMPLES / 6


def test_packing_keeps_every_token_in_its_order():
    documents = [list(range(10 * n + 1, 10 * n + 1 + n % 10)) for n in range(600)]
    tokens = [token for document in documents for token in [*document, 0]]
    make = partial(data.Packed, documents, 5, separator=0, overlap=1)
    cut = [tokens[at : at + 5] for at in range(0, len(tokens) - 4, 4)]
    assert [sequence.tolist() for sequence in make()] == cut

    alone, others = (list(chain(*drive(make, 15, replicas=n)[0])) for n in (1, 3))
    assert torch.equal(torch.stack(alone), torch.stack(others))
    targets = Counter(torch.stack(alone[: len(cut)])[:, 1:].flatten().tolist())
    assert not targets - Counter(tokens)


def test_each_batch_of_a_mix_has_its_sources_by_their_weights():
    make = partial(data.Mixed, [range(SAMPLES), range(-300, 0), [0.5]], [4, 1, 0])
    samples, _ = drive(make, 40)
    assert {sum(x < 0 for x in step) for step in samples} == {15}
    assert Counter(x for x in chain(*samples) if x < 0) == dict.fromkeys(range(-300, 0), 2)
    with pytest.raises(UsageError, match="source 1 of Mixed has no more samples"):
        drive(partial(data.Mixed, [range(SAMPLES), range(10)], [1, 1]), 1)


def test_a_sampler_s_batches_are_all_taken_in_its_order():
    loader = DataLoader(range(SAMPLES), batch_sampler=streams.ByTokens(), collate_fn=list)
    sampled, expected = source("train", loader, None, SETTING), []
    for epoch in range(4):
        loader.batch_sampler.set_epoch(epoch)
        expected += loader
    in_an_epoch = sampled.length // SETTING.batch_size
    for number in [*range(3 * in_an_epoch), 5, 2 * in_an_epoch]:
        epoch, place = divmod(number, in_an_epoch)
        order = Order(1, epoch, 0, (place * SETTING.batch_size,))
        assert sampled.load(order).batch == expected[number]


class Endless(IterableDataset):
    def __iter__(self):
        return iter(range(10**9))


class Forgetful(streams.Counting):
    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (Endless, "Give it state_dict and load_state_dict"),
        (interleaved, "give flockstep.data.Mixed its sources"),
        (Forgetful, "Make its state_dict plain values"),
        (lambda: streams.hugging_face().shuffle(0), r"Leave out \.shuffle\(\)"),
        (lambda: data.Stream(lambda _: iter(partial(os.urandom, 4), 0), shards=2), "global gen"),
        (lambda: (n for n in range(9)), "opens its files in __iter__"),
        (lambda: data.Packed(["text"], 4), "give tokenize="),
        (lambda: data.Mixed([[1], [2]], [1, -1]), "numbers from 0"),
    ],
)
def test_a_stream_that_a_kill_would_harm_is_refused_with_its_fix(make, fix):
    with pytest.raises(UsageError, match=fix):
        replica(make)


def test_a_loader_for_one_of_several_replicas_is_refused():
    loader = DataLoader(range(9), sampler=DistributedSampler(range(9), 2, 0))
    with pytest.raises(UsageError, match="give it all of the data"):
        source("train", loader, None, SETTING)


def test_a_stream_that_fails_or_has_changed_stops_the_run():
    def read(shard, start=0):
        return (1 / (500 - n) for n in range(start, 600))

    make = partial(data.Stream, shards=2, identity="own", block=50)
    with pytest.raises(data.DataError, match=r"shard \d, sample 500: ZeroDivisionError"):
        drive(partial(make, read), 30)
    state = stored(drive(partial(make, read), 5)[1])
    with pytest.raises(data.DataError, match="it has changed"):
        load(replica(partial(make, partial(read, start=1)), state, 5), 6, 0)


@pytest.mark.parametrize("kind", ["mixed", "parquet", "weighted", "tokens"])
def test_a_kill_a_join_and_a_resume_give_the_digest_of_one_worker(tmp_path, kind):
    def run(flags):
        shape = "--micro-batches 4 --micro-batch-size 20"
        return train(tmp_path, f"{HERE / 'streams.py'}:workload", f"{shape} --set {kind=} {flags}")

    expected = run("--steps 70").summary["digest"]
    (tmp_path / "run").rename(tmp_path / "undisturbed")
    run("--steps 45 --workers 2 --min-workers 2 --loader-workers 1 --set trap=20")
    assert_one_worker_was_replaced(tmp_path / "run")
    assert run("--steps 70").summary["digest"] == expected
