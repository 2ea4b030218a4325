"""Each kind of data that is read in order. A sample is a number, with noise behind its point."""

import random
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import flockstep
from cluster import kill_this_worker_once
from flockstep import data

SAMPLES = 1500
# Of unlike sizes, so that lanes end at different steps.
SHARDS = [range(700), range(700, 700), range(700, 705), range(705, 1200), range(1200, SAMPLES)]
read = []


def noisy(x):
    read.append(x)
    return x + random.random() / 2


def shard(number):
    return map(noisy, SHARDS[number])


class Counting(IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < SAMPLES:
            self.at += 1
            yield noisy(self.at - 1)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class ByTokens:
    """Batches of at most 40 tokens, where sample `n` has `1 + n % 9`. Epochs differ in length."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        batch = []
        for index in random.Random(self.epoch).sample(range(SAMPLES), SAMPLES):
            if sum(1 + n % 9 for n in [*batch, index]) > 40:
                yield batch
                batch = []
            batch.append(index)
        yield batch


def write(folder):
    import pyarrow
    from pyarrow import parquet

    folder.mkdir(exist_ok=True)
    for number, own in enumerate(filter(None, SHARDS)):
        table = pyarrow.table({"x": list(own)})
        parquet.write_table(table, folder / f"{number}.parquet", row_group_size=150)
        with pyarrow.output_stream(folder / f"{number}.jsonl.gz") as file:
            file.write("".join(f'{{"x": {x}}}\n' for x in own).encode())


def hugging_face(pattern="*.parquet"):
    import datasets

    files = sorted(map(str, Path().glob(pattern)))
    kind = "parquet" if pattern.endswith("parquet") else "json"
    rows = datasets.load_dataset(kind, data_files=files, streaming=True, split="train")
    return rows.map(lambda row: {"x": noisy(row["x"])})


def sharded(pattern, format):
    return data.Sharded(pattern, format, shard_size=400, window=2)


def of_each_kind():
    documents = sharded("*.jsonl.gz", data.JsonLines())
    sources = [
        hugging_face(),
        Counting(),
        data.Stream(shard, shards=len(SHARDS), block=50),
        data.Packed(documents, 3, tokenize=lambda row: [row["x"]] * 2),
        sharded("*.parquet", data.Parquet()),
    ]
    return data.Mixed(sources, [9, 2, 9, 3, 1])


def number(sample):
    value = sample["x"] if isinstance(sample, dict) else sample
    return torch.as_tensor(value, dtype=torch.float32).mean()


def collate(samples):
    return torch.stack(list(map(number, samples)))[:, None] / SAMPLES


def workload(config):
    model, trap, numbers = torch.nn.Linear(1, 1), config.operational("trap", 0), range(SAMPLES)
    weighted = WeightedRandomSampler(torch.arange(SAMPLES), 900)
    train = {
        "mixed": of_each_kind,
        "parquet": lambda: sharded("*.parquet", data.Parquet()),
        "weighted": lambda: DataLoader(numbers, 30, sampler=weighted, collate_fn=collate),
        "tokens": lambda: DataLoader(numbers, batch_sampler=ByTokens(), collate_fn=collate),
    }[config.get("kind", "mixed")]()

    def loss(model, batch):
        if flockstep.context().step == trap:
            kill_this_worker_once()
        return (model(batch) - batch.square()).square().mean()

    return flockstep.Workload(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 0.01),
        train=train,
        collate=None if isinstance(train, DataLoader) else collate,
        loss=loss,
    )
