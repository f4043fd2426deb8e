"""Reads the text of a model's tokens, from its GGUF header or from the tokenizer that lies beside it."""

from __future__ import annotations

import posixpath
import re
from typing import TypeVar

import msgspec
from msgspec import Struct

from ckptool import limits, notes
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.side_files import list_side_folders
from ckptool.errors import CkptoolError, CorruptError, raise_if_system_failed
from ckptool.formats.protobuf.wire import FieldReader
from ckptool.storage.documents import detect_encoding, read_json_as
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.store import Store

T = TypeVar("T")

_GGUF_KEY = "tokenizer.ggml.tokens"
_PIECES_FIELD = _TEXT_FIELD = 1
"""The numbers of `ModelProto.pieces` and `SentencePiece.piece` in SentencePiece's schema."""


class _Model(Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _AddedToken(Struct):
    id: int
    content: str


class _Tokenizer(Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []


class _TokenText(Struct):
    content: str


class _TokenizerConfig(Struct):
    added_tokens_decoder: dict[str, _TokenText] = {}


def read_vocabulary(catalog: Catalog, tensor_name: str) -> dict[int, str]:
    """Return each token by its number, as the tokenizer spells it. It is empty if there is none that can be read."""
    try:
        for shard in catalog.shards:
            if shard.table and shard.table.format == "gguf":
                tokens = shard.table.read_metadata().get(_GGUF_KEY)
                if isinstance(tokens, list):
                    return dict(enumerate(map(_to_text, tokens)))
        for folder in list_side_folders(catalog):
            if catalog.parts:  # A pipeline's `text_encoder_2` has `tokenizer_2`.
                folder = posixpath.join(folder, tensor_name.partition(".")[0].replace("text_encoder", "tokenizer"))
            if vocabulary := _read_folder(catalog.shards[0].file.store, folder):
                return vocabulary
    except CkptoolError as error:
        raise_if_system_failed(error)
        notes.warn(f"the tokens are not named: {error}")
    return {}


def _read_folder(store: Store, folder: str) -> dict[int, str]:
    def find(*names: str) -> File | None:
        files = (File(store, posixpath.join(folder, name)) for name in names)
        return next((file for file in files if file.is_regular), None)

    if file := find("tokenizer.json"):
        tokenizer = _parse(file, _Tokenizer)
        vocab = tokenizer.model.vocab
        tokens = _invert(vocab) if isinstance(vocab, dict) else dict(enumerate(text for text, _ in vocab))
        return tokens | {token.id: token.content for token in tokenizer.added_tokens}
    if file := find("vocab.json"):
        tokens = _invert(_parse(file, dict[str, int]))
    elif file := find("vocab.txt"):
        tokens = _read_lines(file)
    elif file := find("tokenizer.model", "spiece.model"):
        # Not `sentencepiece.bpe.model`: fairseq's models number their tokens otherwise than that file does.
        tokens = _read_sentencepiece(file)
    else:
        return {}
    if file := find("added_tokens.json"):
        tokens |= _invert(_parse(file, dict[str, int]))
    if file := find("tokenizer_config.json"):
        added = _parse(file, _TokenizerConfig).added_tokens_decoder
        tokens |= {int(number): token.content for number, token in added.items() if number.isdecimal()}
    return tokens


def _parse(file: File, document_type: type[T]) -> T:
    try:
        return read_json_as(file, document_type, "tokenizer")
    except msgspec.ValidationError as error:
        raise CorruptError(f"it is no tokenizer of a known kind ({error})", path=file.path) from error


def _invert(numbers: dict[str, int]) -> dict[int, str]:
    return {number: text for text, number in numbers.items()}


def _read_lines(file: File) -> dict[int, str]:
    limits.require_within(file.size, limits.MAX_DOCUMENT_BYTES, "bytes of tokens", file.path)
    data = file.read(0, file.size)
    text = data.decode(detect_encoding(data), errors="replace")
    # `splitlines` would also cut at U+2028, which is a token of the BERTs.
    return dict(enumerate(re.split(r"\r\n?|\n", text.rstrip("\r\n"))))


def _read_sentencepiece(file: File) -> dict[int, str]:
    limits.require_within(file.size, limits.MAX_DOCUMENT_BYTES, "bytes of tokens", file.path)
    reader = FieldReader(file)
    with translate_parser_errors(file.path, "SentencePiece model"):
        pieces = (field for field in reader.iter_fields(0, file.size) if field.number == _PIECES_FIELD)
        texts = (reader.find(piece, _TEXT_FIELD) for piece in pieces)
        return dict(enumerate(reader.read_text(text, limits.MAX_TEXT_BYTES) if text else "" for text in texts))


def _to_text(token: object) -> str:
    return token.decode(errors="surrogateescape") if isinstance(token, bytes) else str(token)
