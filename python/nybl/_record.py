from typing import Any, ClassVar

RECORDS: dict[str, type["Record"]] = {}
"""nybl's own kinds of record, by name."""


class Record:
    """An argument that is made of fields, which `__match_args__` names in the constructor's order.

    What cannot change in it is made a C++ object once, by `_bind`, and the binding keeps that in
    `_bound`. Its tensors can change, so the binding reads those at every call.
    """

    __slots__ = ("_bound",)  # Outside `vars`, which has the fields.
    __match_args__: ClassVar[tuple[str, ...]]
    _kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "_bind" in vars(cls):  # Not a base class, and not a user's subclass.
            cls._kind = cls.__name__
            RECORDS[cls._kind] = cls

    def _bind(self) -> object:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)
