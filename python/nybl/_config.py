import os
from dataclasses import dataclass
from typing import Literal

from nybl import _C
from nybl._errors import bad_argument

Precision = Literal["full", "fast"]

_TENSORMAP_UPDATES = (None, "smem", "gmem")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 < value < 2**31


@dataclass(frozen=True)
class Config:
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
        if self.tensormap_update not in _TENSORMAP_UPDATES:
            got = repr(self.tensormap_update)
            raise bad_argument("Config", "tensormap_update", "'smem', 'gmem' or None", got)


def flatten_config(operation: str, config: Config | None) -> tuple[int, ...]:
    """The fields as integers, with 0 for None."""
    if config is None:
        return ()
    if not isinstance(config, Config):
        raise bad_argument(operation, "config", "a nybl.Config or None", type(config))
    return (
        config.tile_m or 0,
        config.tile_n or 0,
        config.tile_k or 0,
        config.split_k or 0,
        *(config.cluster or (0, 0)),
        _TENSORMAP_UPDATES.index(config.tensormap_update),
    )


def load_tuning(path: str | os.PathLike[str]) -> list[str]:
    """Makes a file from `nybl tune` this process's table of Configs, in place of NYBL_TUNING's.

    Returns the rows that it skipped, as "path:line: reason". On an error the old table stays.
    """
    return _C.load_tuning(os.fspath(path))


def clear_tuning() -> None:
    """Drops the table, so that the back ends choose every Config."""
    _C.clear_tuning()
