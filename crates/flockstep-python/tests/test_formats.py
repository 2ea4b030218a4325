"""`flockstep.data.Sharded` on files as their own libraries write them."""

import datetime
import decimal
import gzip
import io
import json
import math
import tarfile

import pyarrow
import pytest
from pyarrow import ipc, parquet

from flockstep import data

pytestmark = pytest.mark.usefixtures("as_a_user")

ROWS = [
    {
        "id": n,
        "text": None if n % 7 == 0 else f"é {n}",
        "ids": list(range(n % 4)),
        "image": {"bytes": bytes([n % 256]), "path": None},
        "score": n / 8,
        "good": n % 2 == 0,
    }
    for n in range(300)
]
TABLE = pyarrow.Table.from_pylist(ROWS)


def compressed(path, content):
    with pyarrow.output_stream(path, compression="detect") as file:
        file.write(content)
    return path


def tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def backwards(pipeline):
    return [pipeline[index] for index in reversed(range(len(pipeline)))][::-1]


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_parquet_has_the_rows_that_were_written(tmp_path, codec):
    parquet.write_table(TABLE[:250], "a.parquet", compression=codec, row_group_size=100)
    parquet.write_table(TABLE[:0], "b.parquet")
    parquet.write_table(TABLE[250:], "c.parquet", compression=codec, data_page_version="2.0")
    (tmp_path / "_SUCCESS").touch()
    assert backwards(data.Sharded(tmp_path, data.Parquet(), shard_size=900)) == ROWS
    assert data.Sharded("*.parquet", data.Parquet(columns=["score", "id"]))[9] == {
        "id": 9,
        "score": 9 / 8,
    }


@pytest.mark.parametrize("writer", [ipc.new_file, ipc.new_stream])
@pytest.mark.parametrize("codec", [None, "zstd", "lz4"])
def test_arrow_has_the_rows_that_were_written(writer, codec):
    with writer("a.arrow", TABLE.schema, options=ipc.IpcWriteOptions(compression=codec)) as file:
        file.write_table(TABLE, max_chunksize=70)
    assert backwards(data.Sharded("a.arrow", data.Arrow(), shard_size=900)) == ROWS


def test_what_datasets_and_pandas_save_is_read():
    import datasets

    datasets.Dataset.from_list(ROWS).save_to_disk("saved", num_shards=2)
    saved = datasets.load_from_disk("saved")
    saved.map(lambda _: {"more": 1}).shuffle(seed=0)
    assert list(data.Sharded("saved", data.Arrow())) == ROWS
    datasets.DatasetDict(train=saved, test=saved).save_to_disk("splits")
    with pytest.raises(data.DataError, match="a folder for each split"):
        data.Sharded("splits", data.Arrow())

    columns = {
        "kind": pyarrow.array(["a"]).dictionary_encode(),
        "day": [datetime.date(2020, 1, 2)],
        "at": [datetime.datetime(2020, 1, 2, 3, 4, 5)],
        "price": [decimal.Decimal("1.50")],
        "large": pyarrow.array([2**64 - 1], pyarrow.uint64()),
    }
    pyarrow.table(columns).to_pandas().set_axis([7]).to_parquet("a.parquet")
    row = {"kind": "a", "day": "2020-01-02", "at": "2020-01-02T03:04:05", "price": "1.50"}
    assert list(data.Sharded("a.parquet", data.Parquet())) == [row | {"large": 2**64 - 1}]


@pytest.mark.parametrize("ending", ["gz", "zst"])
def test_every_text_format_may_be_compressed(tmp_path, ending):
    def read(name, text, format):
        return list(data.Sharded(compressed(tmp_path / f"{name}.{ending}", text.encode()), format))

    assert read("a.txt", "\ufeffa\r\nb\r\n\r\nc", data.Lines()) == ["a", "b", "c"]
    assert read("b.txt", "a\nb\n\nc", data.Paragraphs()) == ["a\nb", "c"]
    assert read("a.csv", "x;y\n1,5;2\n", data.Csv())[0].numbers() == [1.5, 2]
    assert read("a.json", json.dumps([{"a": 1}, 2], indent=2), data.JsonArray()) == [{"a": 1}, 2]
    odd = [math.nan, math.inf, -math.inf, 10**30, "NaN", "\ud83d"]
    assert repr(read("a.jsonl", json.dumps(odd), data.JsonLines())) == repr([odd])


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_tar_file_has_a_sample_for_each_name(tmp_path, name):
    deep = "é" * 80 + "/v1.0/b"
    members = {"a.jpg": b"\xff\xd8", "._a.jpg": b"fork", "a.seg.png": b"", f"{deep}.cls": b"7"}
    assert backwards(data.Sharded(tar(tmp_path / name, members), data.WebDataset())) == [
        {"__key__": "a", "jpg": b"\xff\xd8", "seg.png": b""},
        {"__key__": deep, "cls": b"7"},
    ]


def test_a_damaged_table_is_named(tmp_path):
    parquet.write_table(TABLE, "a.parquet", write_page_checksum=True, compression="none")
    with ipc.new_stream("a.arrow", TABLE.schema) as file:
        file.write_table(TABLE, max_chunksize=70)
    for path, format in [("a.parquet", data.Parquet()), ("a.arrow", data.Arrow())]:
        whole, opened = (tmp_path / path).read_bytes(), data.Sharded(path, format)
        changed = whole.replace("é 11".encode(), "é 12".encode())
        (tmp_path / path).write_bytes(changed)
        with pytest.raises(data.DataError, match=f"record 1.*{path}|{path}.*record 1"):
            opened[11]
        for end in [*range(1, len(whole), 499), len(whole) - 8]:
            (tmp_path / path).write_bytes(whole[:end])
            with pytest.raises(data.DataError, match=path):
                data.Sharded(path, format)
    parquet.write_table(TABLE, "a.parquet")
    with pytest.raises(data.DataError, match=r"label.*id.*text"):
        data.Sharded("a.parquet", data.Parquet(columns=["label"]))
    parquet.write_table(TABLE.select(["id"]), "b.parquet")
    with pytest.raises(data.DataError, match=r"b\.parquet: it has the columns"):
        data.Sharded(tmp_path, data.Parquet())
    with pytest.raises(data.DataError, match="Parquet"):
        data.Sharded("a.parquet", data.JsonLines())


def test_a_small_file_that_would_fill_the_memory_is_refused(tmp_path):
    (tmp_path / "long.gz").write_bytes(gzip.compress(b"a" * (1 << 20)) * 4096)
    (tmp_path / "many.gz").write_bytes(gzip.compress((b"a" * 4095 + b"\n") * 256) * 4096)
    for name in ("long.gz", "many.gz"):
        with pytest.raises(data.DataError, match=rf"{name}.* line \d+.*(MiB|limit)"):
            data.Sharded(name, data.Lines(), cache=data.Cache("cache"))
