"""How the bytes of a file become samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, ClassVar, Literal

from flockstep._errors import UsageError


@dataclass(frozen=True)
class Format:
    _NAME: ClassVar[str]

    def _message(self) -> dict[str, Any]:
        return {"format": self._NAME, **asdict(self)}


@dataclass(frozen=True)
class Lines(Format):
    """Each line of text that is not blank, as a `str`."""

    _NAME = "lines"


@dataclass(frozen=True)
class Paragraphs(Format):
    """Each run of lines between blank ones, as a `str`."""

    _NAME = "paragraphs"


@dataclass(frozen=True)
class JsonLines(Format):
    """The JSON value on each line that is not blank."""

    _NAME = "json-lines"


@dataclass(frozen=True)
class JsonArray(Format):
    """Each item of the one JSON array that is the file."""

    _NAME = "json-array"


@dataclass(frozen=True, kw_only=True)
class _Table(Format):
    columns: Sequence[str] | None = None
    """Those to read. Parquet fetches no others."""

    def __post_init__(self) -> None:
        if isinstance(self.columns, str):
            raise UsageError(f"columns is a list of names, such as [{self.columns!r}]")


@dataclass(frozen=True, kw_only=True)
class Parquet(_Table):
    """Each row, as a `dict`."""

    _NAME = "parquet"


@dataclass(frozen=True, kw_only=True)
class Arrow(_Table):
    """Each row of an Arrow file or stream, as a `dict`."""

    _NAME = "arrow"


@dataclass(frozen=True)
class WebDataset(Format):
    """Each run of files in a tar file that share a name, as a `dict` from ending to `bytes`."""

    _NAME = "web-dataset"


@dataclass(frozen=True, kw_only=True)
class Csv(Format):
    """Each row of a table, as a `Row`. What is not given is found, or asked for if unclear."""

    _NAME = "csv"
    delimiter: str | None = None
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    skip: int = 0
    """The lines to leave out at the top of each file."""


@dataclass(frozen=True)
class Tokens(Format):
    """Each run of `length` token ids, as an `int64` tensor."""

    _NAME = "tokens"
    length: int
    _: KW_ONLY
    type: Literal["u8", "u16", "u32", "i64"] | None = None
    """The little-endian integers in files that are not `.npy`."""
    overlap: int = 0
    """The tokens that a sample shares with the one before. Use 1 for next-token targets."""
    vocabulary: int | None = None
    """A file with a token of this or more is refused."""


class Row:
    """One row of a table. A column is an index or a name, and errors give the file and the line."""

    def __init__(
        self,
        fields: Sequence[str],
        numbers: Sequence[float | None],
        places: Mapping[str, int],
        ask: Callable[[int | str, bool], Any],
    ) -> None:
        self._fields, self._numbers, self._places, self._ask = fields, numbers, places, ask

    def __len__(self) -> int:
        return len(self._fields)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __repr__(self) -> str:
        return f"Row({self._fields})"

    def __getitem__(self, column: int | str) -> str:
        """A field, without the space around it."""
        return str(self._read(self._fields, column, number=False))

    def number(self, column: int | str) -> float:
        """A field that must be a finite number."""
        return float(self._read(self._numbers, column, number=True))

    def numbers(self) -> list[float]:
        """All of the fields, which must be finite numbers."""
        return [self.number(at) if n is None else n for at, n in enumerate(self._numbers)]

    def _read(self, values: Sequence[Any], column: int | str, number: bool) -> Any:
        if isinstance(column, int) and column < 0:
            column = range(len(self))[column]
        place = self._places.get(column, len(self)) if isinstance(column, str) else column
        value = values[place] if place < len(self) else None
        # The reader may know the column by another spelling, and else it has the message.
        return self._ask(column, number) if value is None else value
