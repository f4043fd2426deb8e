"""Reads a pickle of protocol 0 to 5 into inert objects. Nothing that the pickle names is imported or called.

The standard unpickler will not do, even with `find_class` replaced: it allocates whatever a length or a memo
index asks for, hashes keys of any depth, and loads every array. Here an instruction takes constant time and
memory, and nothing from the file is hashed but text.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from ckptool import limits
from ckptool.formats.unpickling.actions import MAX_INLINE_BYTES, SPECIAL_FUNCTIONS, PickleActions, PickleStream
from ckptool.formats.unpickling.pickle_objects import Global, PickledObject
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource
from ckptool.tables.pickle_globals import PickleGlobals


class _Opcode(NamedTuple):
    """The first byte of an instruction in a pickle, under the name that `pickletools` gives it."""

    name: str
    code: bytes
    action: str
    """The name of the unpickler's method that carries the instruction out."""
    argument: struct.Struct | None = None
    """The layout of a number that follows the opcode. The action reads any other argument itself."""


_UINT8 = struct.Struct("<B")
_UINT16 = struct.Struct("<H")
_UINT32 = struct.Struct("<I")
_UINT64 = struct.Struct("<Q")

# The unpickler's loop carries out these itself. `torch.load(weights_only=True)` accepts all of them but MEMOIZE.
MEMOIZE = 0x94
BINFLOAT = ord("G")
BININT = ord("J")
LONG_BINGET = ord("j")
BINUNICODE = ord("X")
BINGET = ord("h")
BININT1 = ord("K")
LONG_BINPUT = ord("r")
MARK = ord("(")
TUPLE2 = 0x86
EMPTY_TUPLE = ord(")")
EMPTY_DICT = ord("}")
SETITEMS = ord("u")
REDUCE = ord("R")
NEWOBJ = 0x81
TUPLE1 = 0x85
TUPLE = ord("t")
BININT2 = ord("M")
STOP = ord(".")
BUILD = ord("b")  # The loop leaves the rarer cases of this one to its action.

_OPCODES = (
    _Opcode("PROTO", b"\x80", "_ignore", _UINT8),
    _Opcode("FRAME", b"\x95", "_ignore", _UINT64),
    _Opcode("READONLY_BUFFER", b"\x98", "_ignore"),
    _Opcode("NEXT_BUFFER", b"\x97", "_refuse_outside_buffer"),
    _Opcode("NONE", b"N", "_push_none"),
    _Opcode("NEWTRUE", b"\x88", "_push_true"),
    _Opcode("NEWFALSE", b"\x89", "_push_false"),
    _Opcode("LONG1", b"\x8a", "_push_long", _UINT8),
    _Opcode("LONG4", b"\x8b", "_push_long", _UINT32),
    _Opcode("INT", b"I", "_push_int_line"),
    _Opcode("LONG", b"L", "_push_int_line"),
    _Opcode("FLOAT", b"F", "_push_float_line"),
    _Opcode("SHORT_BINUNICODE", b"\x8c", "_push_string", _UINT8),
    _Opcode("BINUNICODE8", b"\x8d", "_push_string", _UINT64),
    _Opcode("UNICODE", b"V", "_push_unicode_line"),
    _Opcode("SHORT_BINSTRING", b"U", "_push_python2_string", _UINT8),
    _Opcode("BINSTRING", b"T", "_push_python2_string", _UINT32),
    _Opcode("STRING", b"S", "_push_python2_string_line"),
    _Opcode("SHORT_BINBYTES", b"C", "_push_bytes", _UINT8),
    _Opcode("BINBYTES", b"B", "_push_bytes", _UINT32),
    _Opcode("BINBYTES8", b"\x8e", "_push_bytes", _UINT64),
    _Opcode("BYTEARRAY8", b"\x96", "_push_bytes", _UINT64),
    _Opcode("BINPUT", b"q", "_put_in_memo", _UINT8),
    _Opcode("PUT", b"p", "_put_in_memo_line"),
    _Opcode("GET", b"g", "_get_from_memo_line"),
    _Opcode("POP", b"0", "_discard_top"),
    _Opcode("POP_MARK", b"1", "_pop_to_mark"),
    _Opcode("DUP", b"2", "_duplicate_top"),
    _Opcode("TUPLE3", b"\x87", "_make_tuple_of_three"),
    _Opcode("EMPTY_LIST", b"]", "_push_empty_list"),
    _Opcode("LIST", b"l", "_make_list"),
    _Opcode("APPEND", b"a", "_append_one"),
    _Opcode("APPENDS", b"e", "_append_marked"),
    # Sets are read as lists, so that their members need not be hashed.
    _Opcode("EMPTY_SET", b"\x8f", "_push_empty_list"),
    _Opcode("FROZENSET", b"\x91", "_make_list"),
    _Opcode("ADDITEMS", b"\x90", "_append_marked"),
    _Opcode("DICT", b"d", "_make_dict"),
    _Opcode("SETITEM", b"s", "_set_one_item"),
    _Opcode("GLOBAL", b"c", "_push_global_lines"),
    _Opcode("STACK_GLOBAL", b"\x93", "_push_stack_global"),
    _Opcode("EXT1", b"\x82", "_push_extension", _UINT8),
    _Opcode("EXT2", b"\x83", "_push_extension", _UINT16),
    _Opcode("EXT4", b"\x84", "_push_extension", _UINT32),
    _Opcode("NEWOBJ_EX", b"\x92", "_call_with_keywords"),
    _Opcode("INST", b"i", "_call_class_lines"),
    _Opcode("OBJ", b"o", "_call_marked_class"),
    _Opcode("BUILD", b"b", "_set_state"),
    _Opcode("BINPERSID", b"Q", "_push_stack_persistent_id"),
    _Opcode("PERSID", b"P", "_push_persistent_id_line"),
)
"""The opcodes that the loop leaves to an action."""

_WEIGHTS_ONLY_TEXT = """
    PROTO GLOBAL BUILD APPEND APPENDS SETITEM TUPLE3 NONE NEWFALSE NEWTRUE EMPTY_LIST EMPTY_SET SHORT_BINSTRING LONG1
    BINPERSID BINPUT
"""
_WEIGHTS_ONLY_NAMES = frozenset(_WEIGHTS_ONLY_TEXT.split())
"""Of `_OPCODES`, the unpickler of `torch.load(weights_only=True)` knows only these."""


_INFLATION_ALLOWANCE_BYTES = 1024**2
"""A compressed pickle may inflate to this size whatever its ratio."""

_CALL_OPCODES = frozenset({REDUCE, NEWOBJ})

_Handler: TypeAlias = tuple[Callable[..., object], int, Any, bool]
"""An opcode's method, its argument's size and unpacking function, and whether `weights_only=True` accepts it."""

_unpack_uint32 = struct.Struct("<I").unpack_from
_unpack_int32 = struct.Struct("<i").unpack_from
_unpack_double = struct.Struct(">d").unpack_from


class Unpickler(PickleActions):
    """A reader of the pickles that follow one another in a source, one for each call of `load`."""

    kinds_with_special_state: frozenset[str] = frozenset()
    """The kinds of object for which a subclass's own `_set_state` must be called."""

    def __init__(self, source: ByteSource, found_globals: PickleGlobals, max_parsed_bytes: int | None = None) -> None:
        if max_parsed_bytes is None:
            max_parsed_bytes = compute_pickle_limit(source.packed_bytes)
        super().__init__(PickleStream(source, max_parsed_bytes), found_globals)

    def load(self) -> Any:
        """Read the next pickle, and return the value that it describes."""
        stream = self.stream
        with translate_parser_errors(stream.source.path, "pickle", TypeError, AttributeError):
            has_stopped = False
            while not has_stopped:
                if stream.cursor > stream.refill_after:
                    stream.refill()
                has_stopped = self._run_buffered_instructions()
            value = self._stack.pop()
        self._stack = []
        self._outer_stacks = []
        self._memo = []
        return value

    def _run_buffered_instructions(self) -> bool:
        """Carry out instructions until the buffer needs a refill or the pickle ends. Return whether it has ended.

        A pickle can have tens of millions of instructions, and a call costs more than most of them do. So the
        commonest are carried out right here on local variables, in the order of their frequency.
        """
        unpickler_class: type = type(self)
        handlers = _make_handlers(unpickler_class)
        found_globals = self.found_globals
        lookups = found_globals.unexplained_lookups
        stream = self.stream
        buffer, cursor, refill_after = stream.buffer, stream.cursor, stream.refill_after
        stack, outer_stacks, memo = self._stack, self._outer_stacks, self._memo
        special_kinds = self.kinds_with_special_state
        has_memoize = False
        try:
            while True:  # In CPython 3.11, a condition here would be slower than the test below.
                if cursor > refill_after:
                    break
                code = buffer[cursor]
                if code == MEMOIZE:
                    cursor += 1
                    memo.append(stack[-1])
                    has_memoize = True
                elif code == BINGET:
                    cursor += 2
                    stack.append(memo[buffer[cursor - 1]])
                    if lookups:
                        self._count_lookup(stack[-1])
                elif code == LONG_BINGET:
                    cursor += 5
                    stack.append(memo[_unpack_uint32(buffer, cursor - 4)[0]])
                    if lookups:
                        self._count_lookup(stack[-1])
                elif code == BININT1:
                    cursor += 2
                    stack.append(buffer[cursor - 1])
                elif code == LONG_BINPUT:
                    cursor += 5
                    [key] = _unpack_uint32(buffer, cursor - 4)
                    if key == len(memo):
                        memo.append(stack[-1])
                    else:
                        self._stack = stack
                        self._put_in_memo(key)
                        memo = self._memo
                elif code == MARK:
                    cursor += 1
                    outer_stacks.append(stack)
                    stack = []
                elif code == TUPLE2:
                    cursor += 1
                    second = stack.pop()
                    stack[-1] = (stack[-1], second)
                elif code == BININT2:
                    cursor += 3
                    stack.append(buffer[cursor - 2] + 256 * buffer[cursor - 1])
                elif code == EMPTY_TUPLE:
                    cursor += 1
                    stack.append(())
                elif code == EMPTY_DICT:
                    cursor += 1
                    stack.append(PickledObject("dict"))
                elif code == SETITEMS:
                    cursor += 1
                    keys_and_values = stack
                    stack = outer_stacks.pop()
                    target = stack[-1]
                    if type(target) is PickledObject and not target.keys_and_values and len(keys_and_values) % 2 == 0:
                        target.keys_and_values = keys_and_values
                    else:
                        self._stack = stack
                        self._set_items(keys_and_values)
                elif code in _CALL_OPCODES:
                    cursor += 1
                    args = stack.pop()
                    function = stack[-1]
                    if type(function) is Global and type(args) is tuple and function.name not in SPECIAL_FUNCTIONS:
                        stack[-1] = PickledObject(function.name, args)
                    else:
                        self._stack, stream.cursor = stack, cursor
                        self._push_call(stack.pop(), args)
                elif code == TUPLE1:
                    cursor += 1
                    stack[-1] = (stack[-1],)
                elif code == BUILD and type(stack[-2]) is PickledObject and stack[-2].kind not in special_kinds:
                    cursor += 1
                    state = stack.pop()
                    stack[-1].state = state
                elif code == TUPLE:
                    cursor += 1
                    elements = tuple(stack)
                    stack = outer_stacks.pop()
                    stack.append(elements)
                elif code == BINUNICODE:
                    cursor += 5
                    [size] = _unpack_uint32(buffer, cursor - 4)
                    if size <= MAX_INLINE_BYTES and cursor + size <= refill_after:
                        stack.append(buffer[cursor : cursor + size].decode("utf-8", "surrogatepass"))
                        cursor += size
                    else:
                        self._stack, stream.cursor = stack, cursor
                        self._push_string(size)
                        cursor = stream.cursor
                elif code == BINFLOAT:
                    cursor += 9
                    stack += _unpack_double(buffer, cursor - 8)
                elif code == BININT:
                    cursor += 5
                    stack += _unpack_int32(buffer, cursor - 4)
                elif code in handlers:
                    action, argument_bytes, unpack, is_weights_only = handlers[code]
                    if not is_weights_only:
                        found_globals.needs_full_unpickler = True
                    cursor += 1 + argument_bytes
                    self._stack, stream.cursor = stack, cursor
                    if argument_bytes:
                        action(self, unpack(buffer, cursor - argument_bytes)[0])
                    else:
                        action(self)
                    if stream.buffer is not buffer:  # The action has read a whole pickle inside this one.
                        return False
                    stack, memo, cursor = self._stack, self._memo, stream.cursor
                elif code == STOP:
                    self._stack, stream.cursor = stack, cursor + 1
                    return True
                else:
                    stream.cursor = cursor
                    raise ValueError(f"no operation has the code {code:#04x}, at its byte {stream.offset}")
        except (IndexError, struct.error):
            if cursor <= len(buffer):  # Otherwise an argument is cut off, which the next refill reports.
                raise
        finally:
            found_globals.needs_full_unpickler |= has_memoize
        self._stack, stream.cursor = stack, cursor
        return False


def compute_pickle_limit(stored_bytes: int) -> int:
    """Return how many bytes of a pickle may be parsed, so that a small compressed one cannot fill the memory."""
    return _INFLATION_ALLOWANCE_BYTES + limits.MAX_PICKLE_RATIO * stored_bytes


@cache
def _make_handlers(unpickler_class: type) -> dict[int, _Handler]:
    """Return the handler of each opcode that has an action."""
    handlers: dict[int, _Handler] = {}
    for opcode in _OPCODES:
        action = getattr(unpickler_class, opcode.action)
        is_weights_only = opcode.name in _WEIGHTS_ONLY_NAMES
        if opcode.argument is None:
            handlers[ord(opcode.code)] = (action, 0, None, is_weights_only)
        else:
            handlers[ord(opcode.code)] = (action, opcode.argument.size, opcode.argument.unpack_from, is_weights_only)
    return handlers
