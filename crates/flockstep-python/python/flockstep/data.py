"""Data pipelines, for `Workload(train=...)` and `validation=`.

`Sharded` reads files. `Indexed` gives a map-style dataset an identity, `Generated` follows a
recipe, and `MicroEpoch` reads shards of your own. `Batches` makes whole micro-batches. `Stream`
reads in order, `Packed` cuts documents into sequences, and `Mixed` draws on several sources.
"""

from flockstep._batches import Batches
from flockstep._data.client import DataError
from flockstep._data.flows import Mixed, Packed
from flockstep._data.formats import (
    Arrow,
    Csv,
    JsonArray,
    JsonLines,
    Lines,
    Paragraphs,
    Parquet,
    Row,
    Tokens,
    WebDataset,
)
from flockstep._data.kinds import Generated, Indexed, MicroEpoch
from flockstep._data.pipeline import Descriptor, Pipeline
from flockstep._data.sharded import Cache, Sharded
from flockstep._data.stream import Stream

__all__ = [
    "Arrow",
    "Batches",
    "Cache",
    "Csv",
    "DataError",
    "Descriptor",
    "Generated",
    "Indexed",
    "JsonArray",
    "JsonLines",
    "Lines",
    "MicroEpoch",
    "Mixed",
    "Packed",
    "Paragraphs",
    "Parquet",
    "Pipeline",
    "Row",
    "Sharded",
    "Stream",
    "Tokens",
    "WebDataset",
]
