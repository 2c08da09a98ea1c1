from typing import Any, ClassVar

RECORDS: dict[str, type["Record"]] = {}
"""nybl's own kinds of record, by name."""


class Record:
    """An argument that is made of fields, which `__match_args__` names in the constructor's order.

    What cannot change in it is given to the binding once, and kept as `_bound`. Its tensors can
    change, so the binding reads those at every call.
    """

    __match_args__: ClassVar[tuple[str, ...]]
    _kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "_bound" in vars(cls):  # Not a base class, and not a user's subclass.
            cls._kind = cls.__name__
            RECORDS[cls._kind] = cls

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_bound"}
