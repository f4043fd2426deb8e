"""Carries out the instructions of a pickle on a stack of inert objects.

The actions also record each class and function that the pickle names, for the warning about dangerous pickles. Three
*lookup functions* cannot be judged by their names alone, and many sound checkpoints have them, Ultralytics' among them:

- Python itself pickles a method, a nested class and, in some releases, a member of an enum as a call of `getattr`.
- dill pickles a built-in type as a call of `_load_type`.
- torch's `_load_from_bytes` unpickles its argument.

A use is *ordinary* if it spells out a harmless name, as `getattr(Detect, "forward")` does, and not if it could reach
further, as `getattr(Detect, "__globals__")` does. A use of `_load_from_bytes` is ordinary only in a plain pickle, once
its argument has been read and found to be one storage. Each push of a lookup function is counted as *unexplained*, and
an ordinary call takes the count back. If any count is left at the end, the function is reported as dangerous.
"""

from __future__ import annotations

from typing import Any

from ckptool import limits
from ckptool.errors import UnsupportedError
from ckptool.formats.unpickling.pickle_objects import (
    PERSISTENT_ID,
    PYTHON2_ESCAPES,
    UNICODE_ESCAPES,
    Blob,
    Global,
    PickledObject,
    decode_text,
    get_kind,
)
from ckptool.storage.sources import ByteSource, SubSource
from ckptool.tables.known_globals import COMPUTED_NAME, is_dangerous
from ckptool.tables.pickle_globals import PickleGlobals

MAX_INLINE_BYTES = 4096
"""A longer string stays in the file, as a `Blob`."""
_MAX_LINE_BYTES = MAX_INLINE_BYTES // 2
"""An instruction has at most two lines, which together must fit where a string would."""
_MAX_INSTRUCTION_BYTES = MAX_INLINE_BYTES + 16
_BUFFER_BYTES = 32 * 1024
_MAX_SEARCH_BYTES = 1024 * 1024

_GETATTR = Global("builtins.getattr")
_LOAD_TYPE = Global("dill._dill._load_type")
LOAD_FROM_BYTES = Global("torch.storage._load_from_bytes")
_LOOKUP_FUNCTIONS = {function.name: function for function in (_GETATTR, _LOAD_TYPE, LOAD_FROM_BYTES)}
"""The unpickler pushes these very objects, so that it can recognise them by identity."""

_DATA_TYPES = frozenset(
    {"bool", "bytes", "bytearray", "complex", "dict", "float", "frozenset", "int", "list", "object", "range", "set"}
    | {"slice", "str", "tuple", "NoneType", "PartialType"}
)
_MAX_ATTRIBUTE_LENGTH = 256

_MAX_INT_BYTES = 256
_MAX_GLOBAL_NAME_LENGTH = 1024
_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_RECONSTRUCTOR = "copyreg._reconstructor"
SPECIAL_FUNCTIONS = frozenset({*_LOOKUP_FUNCTIONS, _RECONSTRUCTOR})
"""A call of one of these needs `_push_call`. That of any other global is just a `PickledObject` with its name."""


class PickleActions:
    """The stack and the memo of a pickle, with the actions that `_OPCODES` in `unpickler.py` names."""

    def __init__(self, stream: PickleStream, found_globals: PickleGlobals) -> None:
        self.stream = stream
        self.found_globals = found_globals
        """The set to which the globals are added as they are met."""
        self.persistent_ids: list[Any] = []
        self._stack: list[Any] = []
        """What was pushed since the last MARK. The rest waits in `_outer_stacks`."""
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
        value = _LOOKUP_FUNCTIONS.get(dotted_name, Global(dotted_name))
        self._count_lookup(value)
        self._stack.append(value)

    def _count_lookup(self, value: Any) -> None:
        """If `value` is a lookup function, count one more unexplained use. An ordinary call takes that back."""
        if value is _GETATTR or value is _LOAD_TYPE or value is LOAD_FROM_BYTES:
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
            if kind in _LOOKUP_FUNCTIONS and _is_ordinary_lookup(function, args):
                self.found_globals.unexplained_lookups[kind] -= 1
        else:
            kind = get_kind(function)
            if kind and not _is_ordinary_callee(function):
                # This may call a method that `getattr` has fetched, which makes that lookup unexplained after all.
                self._count_lookup(_GETATTR)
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


class _SparseMemo(dict[int, Any]):
    """A memo that takes any keys. It replaces the list, which is far smaller, once a pickle skips a key."""

    def append(self, value: Any) -> None:
        self[len(self)] = value


def _is_ordinary_lookup(function: Global, args: tuple[Any, ...]) -> bool:
    """Return whether a call of a lookup function asks for something that is spelled out, and not dangerous."""
    if function is LOAD_FROM_BYTES:
        return False
    if function is _LOAD_TYPE:
        return len(args) == 1 and type(args[0]) is str and args[0] in _DATA_TYPES
    match args:
        case (Global(owner_name), str(attribute)):
            pass
        case (PickledObject(kind=owner_name), str(attribute)):
            # What another lookup returned has no name by which to judge its attributes.
            if owner_name in _LOOKUP_FUNCTIONS:
                return _is_class_name(attribute)
        case _:
            return False
    if len(attribute) > _MAX_ATTRIBUTE_LENGTH or attribute.startswith("__"):
        return False
    return not is_dangerous(f"{owner_name}.{attribute}")


def _is_ordinary_callee(call: PickledObject) -> bool:
    """Return whether an ordinary pickle would call the result of `call`. It calls a class, but never a method."""
    if call.kind == _GETATTR.name:
        return len(call.args) == 2 and _is_class_name(call.args[1])
    return call.kind == _LOAD_TYPE.name


def _is_class_name(attribute: Any) -> bool:
    if type(attribute) is not str or len(attribute) > _MAX_ATTRIBUTE_LENGTH:
        return False
    return attribute.removeprefix("_")[:1].isupper() and not is_dangerous(attribute)


class PickleStream:
    """A position in a file of pickles, with a buffer of the bytes that follow. Long strings are passed over unread."""

    def __init__(self, source: ByteSource, max_parsed_bytes: int) -> None:
        self.source = source
        self.buffer = b""
        self.cursor = 0
        """The index in the buffer of the next byte to be parsed."""
        self.refill_after = -1
        """The index after which an instruction may reach past the end of the buffer."""
        self.skipped_bytes = 0
        """The bytes of the long strings that were left in the file."""
        self._buffer_offset = 0
        self._max_parsed_bytes = min(max_parsed_bytes, limits.MAX_PICKLE_BYTES)

    @property
    def offset(self) -> int:
        """The offset in the source of the next byte to be parsed."""
        return self._buffer_offset + self.cursor

    @property
    def parsed_bytes(self) -> int:
        """The bytes that were parsed. The objects that were read take memory in proportion to this."""
        return self.offset - self.skipped_bytes

    def refill(self, size: int = _BUFFER_BYTES) -> None:
        """Make the buffer start at the cursor, and hold a whole instruction unless the source ends first."""
        source = self.source
        offset = self.offset
        source.require_range(offset, 1)
        if self.parsed_bytes > self._max_parsed_bytes:
            cause = f"its pickle takes over {self._max_parsed_bytes} bytes, not counting arrays"
            raise UnsupportedError(cause, path=source.path)
        unparsed = self.buffer[self.cursor :]
        read_offset = offset + len(unparsed)
        self.buffer = unparsed + source.read(read_offset, min(size, source.size - read_offset))
        self._buffer_offset = offset
        self.cursor = 0
        has_more = offset + len(self.buffer) < source.size
        self.refill_after = len(self.buffer) - (_MAX_INSTRUCTION_BYTES if has_more else 1)

    def read_bytes(self, size: int) -> bytes:
        """Return the next bytes of the current instruction."""
        start = self.cursor
        self.cursor += size
        if self.cursor > len(self.buffer):
            self.source.require_range(self._buffer_offset + start, size)
        return self.buffer[start : self.cursor]

    def read_line(self) -> bytes:
        """Return the next line of the current instruction, without its end."""
        stop = self.buffer.find(b"\n", self.cursor, self.cursor + _MAX_LINE_BYTES)
        if stop < 0:
            # A line that the end of the file cuts off is reported as a file that is cut short.
            self.source.require_range(self.offset, min(len(self.buffer) - self.cursor + 1, _MAX_LINE_BYTES))
            raise ValueError("a line has no end")
        return self.read_bytes(stop + 1 - self.cursor)[:-1]

    def read_text_line(self, encoding: str) -> bytes | Blob:
        """Return the next line, in which protocol 0 spells a string. A long one is searched for its end, and left."""
        if self.buffer.find(b"\n", self.cursor, self.cursor + _MAX_LINE_BYTES) >= 0:
            return self.read_line()
        start = self.offset
        while (stop := self.buffer.find(b"\n", self.cursor)) < 0:
            self.skipped_bytes += len(self.buffer) - self.cursor
            self.cursor = len(self.buffer)
            self.refill(min(_BUFFER_BYTES + self.offset - start, _MAX_SEARCH_BYTES))
        self.skipped_bytes += stop - self.cursor
        self.cursor = stop + 1
        return Blob(SubSource(self.source, start, self.offset - 1 - start), encoding)

    def skip_blob(self, size: int, encoding: str | None) -> Blob:
        """Pass over the next bytes without reading them, and return where they are."""
        self.source.require_range(self.offset, size)
        blob = Blob(SubSource(self.source, self.offset, size), encoding)
        self.cursor += size
        self.skipped_bytes += size
        return blob
