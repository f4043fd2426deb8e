"""Carry out the instructions of a pickle on a stack of inert objects.

The actions also record each class and function that the pickle names, for the warning about dangerous pickles.
`getattr` needs more than its name, and `lookups.py` explains how its uses are counted.
"""

from __future__ import annotations

from typing import Any

from ckptool.errors import UnsupportedError
from ckptool.formats.unpickling.lookups import (
    GETATTR,
    LOAD_FROM_BYTES,
    LOAD_TYPE,
    LOOKUP_FUNCTIONS,
    is_ordinary_callee,
    is_ordinary_lookup,
)
from ckptool.formats.unpickling.pickle_objects import PERSISTENT_ID, Blob, Global, PickledObject, get_kind
from ckptool.formats.unpickling.pickle_stream import MAX_INLINE_BYTES, PickleStream
from ckptool.formats.unpickling.pickled_bytes import PYTHON2_ESCAPES, UNICODE_ESCAPES, decode_text
from ckptool.storage.sources import SubSource
from ckptool.tables.dangerous_globals import COMPUTED_NAME
from ckptool.tables.pickle_globals import PickleGlobals

_MAX_INT_BYTES = 256
_MAX_GLOBAL_NAME_LENGTH = 1024
_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_RECONSTRUCTOR = "copyreg._reconstructor"
SPECIAL_FUNCTIONS = frozenset({*LOOKUP_FUNCTIONS, _RECONSTRUCTOR})
"""A call of one of these needs `_push_call`. That of any other global is just a `PickledObject` with its name."""


class _SparseMemo(dict[int, Any]):
    """This memo takes any keys. It replaces the list, which is far smaller, once a pickle skips a key."""

    def append(self, value: Any) -> None:
        self[len(self)] = value


class PickleActions:
    """This holds the stack and the memo of a pickle, and has the actions that `opcodes.py` names."""

    def __init__(self, stream: PickleStream, found_globals: PickleGlobals) -> None:
        self.stream = stream
        self.found_globals = found_globals
        """The globals are added to this set as they are met."""
        self.persistent_ids: list[Any] = []
        self._stack: list[Any] = []
        """The stack holds only what was pushed since the last MARK. The rest waits in `_outer_stacks`."""
        self._outer_stacks: list[list[Any]] = []
        self._memo: list[Any] | _SparseMemo = []

    # These actions push numbers and strings.

    def _ignore(self, argument: int = 0) -> None:
        pass

    def _push_none(self) -> None:
        self._stack.append(None)

    def _push_true(self) -> None:
        self._stack.append(True)

    def _push_false(self) -> None:
        self._stack.append(False)

    def _push_long(self, size: int) -> None:
        if size > _MAX_INT_BYTES:
            self._stack.append(PickledObject("builtins.int", (self.stream.skip_blob(size, None),)))
        else:
            self._stack.append(int.from_bytes(self.stream.read_bytes(size), "little", signed=True))

    def _push_int_line(self) -> None:
        line = self.stream.read_line()
        if line in (b"00", b"01"):  # Protocols 0 and 1 spell False and True so.
            self._stack.append(line == b"01")
        else:
            self._stack.append(int(line.removesuffix(b"L")))

    def _push_float_line(self) -> None:
        self._stack.append(float(self.stream.read_line()))

    def _push_string(self, size: int, encoding: str | None = "utf-8") -> None:
        if size > MAX_INLINE_BYTES:
            self._stack.append(self.stream.skip_blob(size, encoding))
        else:
            data = self.stream.read_bytes(size)
            self._stack.append(data.decode(encoding, "surrogatepass") if encoding else data)

    def _push_bytes(self, size: int) -> None:
        self._push_string(size, None)

    def _push_python2_string(self, size: int) -> None:
        """Push a `str` of Python 2, which may be text or bytes. Reading it as Latin-1 loses nothing."""
        self._push_string(size, "latin-1")

    def _push_python2_string_line(self) -> None:
        quoted = self.stream.read_text_line(PYTHON2_ESCAPES)
        if isinstance(quoted, Blob):
            text = SubSource(self.stream.source, quoted.source.offset + 1, quoted.source.size - 2)
            self._stack.append(Blob(text, PYTHON2_ESCAPES))
        else:
            self._stack.append(decode_text(quoted[1:-1], PYTHON2_ESCAPES)[0])

    def _refuse_outside_buffer(self) -> None:
        cause = "its pickle was written with `buffer_callback`, so the values of its arrays are not in the file"
        raise UnsupportedError(cause, path=self.stream.source.path)

    def _push_unicode_line(self) -> None:
        line = self.stream.read_text_line(UNICODE_ESCAPES)
        self._stack.append(line if isinstance(line, Blob) else line.decode(UNICODE_ESCAPES))

    # These actions work on the memo and the stack.

    def _put_in_memo(self, key: int) -> None:
        if key == len(self._memo):
            self._memo.append(self._stack[-1])
            return
        if type(self._memo) is list and key > len(self._memo):
            self._memo = _SparseMemo(enumerate(self._memo))
        self._memo[key] = self._stack[-1]

    def _put_in_memo_line(self) -> None:
        # Larger keys could be chosen so that their hashes collide.
        self._put_in_memo(int(self.stream.read_line()) % 2**32)

    def _get_from_memo_line(self) -> None:
        key = int(self.stream.read_line())
        if key < 0:
            raise ValueError("a key of the memo is negative")
        self._stack.append(self._memo[key])
        self._count_lookup(self._stack[-1])

    def _pop_to_mark(self) -> list[Any]:
        marked = self._stack
        self._stack = self._outer_stacks.pop()
        return marked

    def _pop(self, count: int) -> list[Any]:
        popped = self._stack[-count:]
        if len(popped) < count:
            raise ValueError("an operation lacks its operands")
        del self._stack[-count:]
        return popped

    def _discard_top(self) -> None:
        if self._stack:
            self._stack.pop()
        else:  # The top of the stack is a mark.
            self._pop_to_mark()

    def _duplicate_top(self) -> None:
        self._count_lookup(self._stack[-1])
        self._stack.append(self._stack[-1])

    # These actions build containers.

    def _make_tuple_of_three(self) -> None:
        self._stack.append(tuple(self._pop(3)))

    def _push_empty_list(self) -> None:
        self._stack.append([])

    def _make_list(self) -> None:
        elements = self._pop_to_mark()
        self._stack.append(elements)

    def _append_one(self) -> None:
        self._append(self._pop(1))

    def _append_marked(self) -> None:
        self._append(self._pop_to_mark())

    def _append(self, elements: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is list:
            target.extend(elements)
        elif type(target) is not Global:  # A change to an imported object is no part of the checkpoint.
            if target.elements:
                target.elements += elements
            else:
                target.elements = elements

    def _make_dict(self) -> None:
        keys_and_values = self._pop_to_mark()
        self._stack.append(PickledObject("dict"))
        self._set_items(keys_and_values)

    def _set_one_item(self) -> None:
        self._set_items(self._pop(2))

    def _set_items(self, keys_and_values: list[Any]) -> None:
        if len(keys_and_values) % 2:
            raise ValueError("a key has no value")
        target = self._stack[-1]
        if type(target) is Global:  # A change to an imported object is no part of the checkpoint.
            return
        if target.keys_and_values:
            target.keys_and_values += keys_and_values
        else:
            target.keys_and_values = keys_and_values

    # These actions describe imports and calls, without making them.

    def _push_global(self, module: str, name: str) -> None:
        if type(module) is not str or type(name) is not str or len(module) + len(name) > _MAX_GLOBAL_NAME_LENGTH:
            self.found_globals.add(COMPUTED_NAME)
            raise ValueError("a class has an impossible name")
        dotted_name = f"{_PYTHON2_MODULES.get(module, module)}.{name}"
        self.found_globals.add(dotted_name)
        value = LOOKUP_FUNCTIONS.get(dotted_name, Global(dotted_name))
        self._count_lookup(value)
        self._stack.append(value)

    def _count_lookup(self, value: Any) -> None:
        """If `value` is a lookup function, count one more unexplained use. An ordinary call takes that back."""
        if value is GETATTR or value is LOAD_TYPE or value is LOAD_FROM_BYTES:
            self.found_globals.unexplained_lookups[value.name] += 1

    def _push_global_lines(self) -> None:
        module = self.stream.read_line().decode()
        name = self.stream.read_line().decode()
        self._push_global(module, name)

    def _push_stack_global(self) -> None:
        module, name = self._pop(2)
        self._push_global(module, name)

    def _push_extension(self, code: int) -> None:
        """Push a global that is named by a number, whose meaning only the program that loads the pickle knows."""
        self._push_global("copyreg", f"extension_{code}")

    def _push_call(self, function: Any, args: Any) -> None:
        if type(args) is not tuple:
            raise ValueError("a call's arguments are no tuple")
        if type(function) is Global:
            kind = function.name
            if kind in LOOKUP_FUNCTIONS and is_ordinary_lookup(function, args):
                self.found_globals.unexplained_lookups[kind] -= 1
        else:
            kind = get_kind(function)
            if kind and not is_ordinary_callee(function):
                # This may call a method that `getattr` has fetched, which makes that lookup unexplained after all.
                self._count_lookup(GETATTR)
        # Protocols 0 and 1 build an instance as `_reconstructor(its class, a base class, the base's value)`.
        if kind == _RECONSTRUCTOR and len(args) == 3 and type(args[0]) is Global:
            kind = args[0].name
            args = args[2:]
        self._stack.append(PickledObject(kind, args))

    def _call_with_keywords(self) -> None:
        function, args, keywords = self._pop(3)
        self._push_call(function, args)
        self._stack[-1].state = keywords

    def _call_class_lines(self) -> None:
        args = self._pop_to_mark()
        self._push_global_lines()
        self._push_call(self._stack.pop(), tuple(args))

    def _call_marked_class(self) -> None:
        function, *args = self._pop_to_mark()
        self._push_call(function, tuple(args))

    def _set_state(self) -> None:
        state = self._stack.pop()
        if type(self._stack[-1]) is PickledObject:
            self._stack[-1].state = state

    def _push_persistent_id(self, persistent_id: Any) -> None:
        if type(persistent_id) is tuple and len(persistent_id) > 1 and persistent_id[0] == "module":
            # The legacy container stores a module's class as ("module", class, source file, source text).
            self.found_globals.needs_full_unpickler = True
            self._count_lookup(persistent_id[1])
            self._stack.append(persistent_id[1])
        else:
            self.persistent_ids.append(persistent_id)
            self._stack.append(PickledObject(PERSISTENT_ID, (persistent_id,)))

    def _push_stack_persistent_id(self) -> None:
        self._push_persistent_id(self._stack.pop())

    def _push_persistent_id_line(self) -> None:
        self._push_persistent_id(self.stream.read_line())
