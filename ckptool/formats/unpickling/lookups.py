"""Tell the ordinary uses of `getattr` and its kin in a pickle from those that could reach anything.

Python itself pickles a method, a nested class and, in some releases, a member of an enum as a call of `getattr`.
dill pickles a built-in type as a call of `_load_type`. Many sound checkpoints have these, Ultralytics' among them.

These two are the *lookup functions*. A use is *ordinary* if it spells out a harmless name, as
`getattr(Detect, "forward")` does, and not if it could reach further, as `getattr(Detect, "__globals__")` does. The
unpickler counts each push of a lookup function as *unexplained*, and takes the count back when it sees an ordinary
call. If any count is left at the end, the function is reported as dangerous.

torch's `_load_from_bytes` unpickles its argument, and is counted in the same way. A use is ordinary only in a plain
pickle, once that argument has been read and found to be one storage.
"""

from __future__ import annotations

from typing import Any

from ckptool.formats.unpickling.pickle_objects import Global, PickledObject
from ckptool.tables.dangerous_globals import is_dangerous

GETATTR = Global("builtins.getattr")
LOAD_TYPE = Global("dill._dill._load_type")
LOAD_FROM_BYTES = Global("torch.storage._load_from_bytes")
LOOKUP_FUNCTIONS = {function.name: function for function in (GETATTR, LOAD_TYPE, LOAD_FROM_BYTES)}
"""The unpickler pushes these very objects, so that it can recognise them by identity."""

_DATA_TYPES = frozenset(
    {"bool", "bytes", "bytearray", "complex", "dict", "float", "frozenset", "int", "list", "object", "range", "set"}
    | {"slice", "str", "tuple", "NoneType", "PartialType"}
)
_MAX_ATTRIBUTE_LENGTH = 256


def is_ordinary_lookup(function: Global, args: tuple[Any, ...]) -> bool:
    """Return whether a call of a lookup function asks for something that is spelled out, and not dangerous."""
    if function is LOAD_FROM_BYTES:
        return False
    if function is LOAD_TYPE:
        return len(args) == 1 and type(args[0]) is str and args[0] in _DATA_TYPES
    match args:
        case (Global(owner_name), str(attribute)):
            pass
        case (PickledObject(kind=owner_name), str(attribute)):
            # What another lookup returned has no name by which to judge its attributes.
            if owner_name in LOOKUP_FUNCTIONS:
                return _is_class_name(attribute)
        case _:
            return False
    if len(attribute) > _MAX_ATTRIBUTE_LENGTH or attribute.startswith("__"):
        return False
    return not is_dangerous(f"{owner_name}.{attribute}")


def is_ordinary_callee(call: PickledObject) -> bool:
    """Return whether an ordinary pickle would call the result of `call`. It calls a class, but never a method."""
    if call.kind == GETATTR.name:
        return len(call.args) == 2 and _is_class_name(call.args[1])
    return call.kind == LOAD_TYPE.name


def _is_class_name(attribute: Any) -> bool:
    if type(attribute) is not str or len(attribute) > _MAX_ATTRIBUTE_LENGTH:
        return False
    return attribute.removeprefix("_")[:1].isupper() and not is_dangerous(attribute)
