import os
from dataclasses import dataclass
from typing import Literal

from nybl import _C
from nybl._errors import bad_argument
from nybl._record import Record

Precision = Literal["full", "fast"]


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 < value < 2**31


@dataclass(frozen=True)
class Config(Record):
    """How a product is cut up. The library chooses whatever is None."""

    tile_m: int | None = None
    """Tokens."""
    tile_n: int | None = None
    """Output features."""
    tile_k: int | None = None
    """The reduction."""
    split_k: int | None = None
    cluster: tuple[int, int] | None = None
    """Thread blocks that share loads, along tokens and along output features."""
    tensormap_update: Literal["smem", "gmem"] | None = None

    def __post_init__(self) -> None:
        for name in ("tile_m", "tile_n", "tile_k", "split_k"):
            value = getattr(self, name)
            if value is not None and not _is_count(value):
                raise bad_argument("Config", name, "a positive integer or None", repr(value))
        if self.cluster is not None:
            is_pair = isinstance(self.cluster, (tuple, list)) and len(self.cluster) == 2
            if not (is_pair and _is_count(self.cluster[0]) and _is_count(self.cluster[1])):
                raise bad_argument("Config", "cluster", "two positive integers", repr(self.cluster))
            object.__setattr__(self, "cluster", tuple(self.cluster))
        if self.tensormap_update not in (None, "smem", "gmem"):
            got = repr(self.tensormap_update)
            raise bad_argument("Config", "tensormap_update", "'smem', 'gmem' or None", got)

    def _bind(self) -> object:
        return _C.bind_config(self)


def load_tuning(path: str | os.PathLike[str]) -> list[str]:
    """Makes a file from `nybl tune` this process's table of Configs, in place of NYBL_TUNING's.

    Returns the rows that it skipped, as "path:line: reason". On an error the old table stays.
    """
    return _C.load_tuning(os.fspath(path))


def clear_tuning() -> None:
    """Drops the table, so that the back ends choose every Config."""
    _C.clear_tuning()


# At once if it is set, so that nothing takes a bad file for a fault of its own call.
if os.environ.get("NYBL_TUNING"):
    _C.settle_tuning()
