"""Holds the base's tensors while an adapter changes them, and follows what becomes of tied tensors.

The result must compute what the base does with the adapter beside it. There an update or a trained copy acts in its
own module alone, so it unties that module's tensor. PEFT's merge adds it to all that are tied, and warns that this is
another model.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from math import prod
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ckptool.assembly.adapters.base import T5_MODEL_TYPES, BaseNames, Ties
from ckptool.assembly.adapters.contents import AdapterContents, LoraConfig
from ckptool.assembly.adapters.pieces import (
    ColumnDoraPiece,
    DifferencePiece,
    LoraPiece,
    Magnitudes,
    PaddedPiece,
    RowDoraPiece,
    SavedPiece,
    StackedExpertsPiece,
    Update,
)
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.derived import DerivedPiece, Operand, derive
from ckptool.assembly.views import concatenate, slice_axis, transpose
from ckptool.conventions import TIE_KEY, is_embedding, is_head, is_head_tied
from ckptool.errors import CkptoolError, UnsupportedError, UsageError
from ckptool.patterns import compile_lazily
from ckptool.tables.table import Entry
from ckptool.tensors.dtypes import DTYPES

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
"""An update can be added to these. Any other dtype holds quantized codes."""

_QUANTIZATION_TENSOR = compile_lazily(r"qweight|weight_packed|weight_scale(_inv)?|scales|SCB")
_RESIZABLE_HEAD = compile_lazily(r"(^|\.)(classifier|score|qa_outputs|lm_head|predictions|head|fc)(\.out_proj)?\.\w+$")
_NUMBER = compile_lazily(r"\d+")

_CLASSIFIER = compile_lazily(r"(classifier|score)(\.out_proj)?\.weight")


class Place(Struct, frozen=True):
    """The tensor of the base that an update is for, or the part of it that the adapter takes for a tensor."""

    name: str
    rows: range | None = None
    """Its rows, where the base fuses what the adapter has apart."""
    is_transposed: bool = False

    def take(self, tensor: Operand) -> Operand:
        """Return this part of the tensor."""
        if self.is_transposed:
            return transpose(tensor)
        return tensor if self.rows is None else slice_axis(tensor, 0, self.rows.start, self.rows.stop)

    def put(self, tensor: Operand, part: Operand) -> Operand:
        """Return the tensor with other values in this part."""
        if self.is_transposed:
            whole = transpose(part)
        elif self.rows is None:
            return part
        else:
            above, below = (
                slice_axis(tensor, 0, 0, self.rows.start),
                slice_axis(tensor, 0, self.rows.stop, tensor.shape[0]),
            )
            whole = concatenate([part for part in (above, part, below) if part.shape[0]], 0)
        return derive(SavedPiece, [whole], tensor.shape, tensor.dtype, dtype_name=tensor.dtype)


class AdaptedModel:
    """A model that starts as the base, and that an adapter changes step by step.

    The adapter may know a tensor by another name than the base does. A parameter called `adapter_name` is the
    adapter's name, and one called `name` is the base's.
    """

    def __init__(
        self,
        base: Catalog,
        model_config: dict[str, Any],
        config: LoraConfig,
        contents: AdapterContents,
        strength: float,
    ) -> None:
        """`model_config` is the base's `config.json`. Every update is multiplied by `strength`."""
        self.base = base
        self.strength = strength
        self.model_config = model_config
        self.config = config
        modules = [layer.module for layer in contents.layers]
        self._ties = Ties(
            base.entries,
            model_config,
            task_type=config.task_type,
            adapter_names=[*(f"{module}.weight" for module in modules), *contents.saved, *contents.copies],
            is_complete=not base.listing_error and not any(is_head(name) for name in base.lost),
        )
        self._tied_names = self._ties.groups
        self._tied_at_first = {name: set(names) for name, names in self._tied_names.items() if len(names) > 1}
        self.entries = base.entries | {name: base.entries[stored] for name, stored in self._ties.absent.items()}
        """The tensors, with the tied ones that the base does not store, so that they can be changed like any other."""
        self.unadapted = dict(self.entries)
        self.lost = dict(base.lost)
        self.names = BaseNames(self.entries.keys() | base.lost.keys(), modules, base.path)
        self.notes: list[str] = []
        self._untied: set[str] = set()
        self.is_untied = False
        """Whether the merged model must be loaded without the ties of its embedding."""

    def find(self, adapter_name: str) -> str | None:
        """Return the base's name for one of the adapter's tensors, or None if the model has no such tensor."""
        return self.names.find(adapter_name) or (adapter_name if adapter_name in self.entries else None)

    def require(self, adapter_name: str) -> str | None:
        """Return the base's name for a tensor, or None if it is unreadable. Raise if the base has no such tensor."""
        found = self.find(adapter_name)
        if found is None and self.base.listing_error:
            self.lost[self.names.renaming.apply(adapter_name)] = self.base.listing_error
            return None
        if found is None:
            raise self.misfit_error(adapter_name, "it changes this tensor, which is missing from the base")
        return found if found in self.entries and not self.entries[found].error else None

    def require_intact(self, adapter_name: str) -> str:
        """Return the base's name for a tensor. Raise if the base has no such tensor, or if it is unreadable."""
        if found := self.require(adapter_name):
            return found
        name = self.find(adapter_name) or self.names.renaming.apply(adapter_name)
        damage = self.lost.get(name) or self.entries[name].error
        assert damage is not None
        raise damage.for_tensor(name)

    def require_floats(self, module: str) -> None:
        """Raise if the base stores the module that the adapter calls `module` as quantized codes."""
        adapter_name = f"{module}.weight"
        found = self.find(adapter_name)
        has_codes = found in self.entries and self.holds_codes(str(found))
        has_scales = any(_QUANTIZATION_TENSOR.fullmatch(child) for child in self.names.list_children(module))
        if has_codes or has_scales or "absmax" in self.names.list_children(adapter_name):
            raise self.quantized_error(found or adapter_name)

    def holds_codes(self, name: str) -> bool:
        """Return whether a tensor can be read, and its values are quantized codes and not weights."""
        entry = self.entries[name]
        return entry.error is None and (entry.reads_as or entry.dtype) not in FLOAT_DTYPES

    def quantized_error(self, name: str) -> CkptoolError:
        """Return the error for a target that is quantized."""
        cause = "it is stored as quantized codes, to which an adapter cannot be added"
        return UsageError(cause, path=self.base.path, tensor=name, hint="It needs the values: `dequantize=True`.")

    def misfit_error(self, name: str, reason: str) -> CkptoolError:
        """Return the error for an adapter that was made for another model."""
        hint = "Check that this is the model on which the adapter was trained."
        return UsageError(f"the adapter does not fit: {reason}", path=self.base.path, tensor=name, hint=hint)

    def add_update(self, place: Place, update: Update, magnitudes: Magnitudes | None = None) -> None:
        """Add an update to a weight, and scale the sum to DoRA's `magnitudes`."""
        if magnitudes is None:
            self.apply_update(place, LoraPiece, update.operands, update=self._at_strength(update))
            return
        piece_type = ColumnDoraPiece if magnitudes.are_of_columns else RowDoraPiece
        operands = [*update.operands, magnitudes.lengths]
        self.apply_update(place, piece_type, operands, update=update, magnitudes=magnitudes, strength=self.strength)

    def add_difference(self, place: Place, difference: Operand, scaling: Update) -> None:
        """Add to a tensor another of its shape, times the scale of `scaling`."""
        self.apply_update(place, DifferencePiece, [difference, *scaling.operands], update=self._at_strength(scaling))

    def add_to_stack(self, place: Place, updates: Sequence[Update], operands: Sequence[Operand]) -> None:
        """Add to each matrix of a stack of experts its own update. `operands` are the tensors behind all of them."""
        self.apply_update(place, StackedExpertsPiece, operands, updates=[*map(self._at_strength, updates)])

    def widen_float8(self, name: str) -> None:
        """Show a float8 tensor that has no scale as float32. In 8 bits, most of an update would be rounded away."""
        entry = self.entries[name]
        siblings = self.names.list_children(name.rpartition(".")[0])
        if entry.dtype.startswith("float8") and not any("scale" in sibling for sibling in siblings):
            widened = replace(_make_saved_entry(Operand(name, entry), "float32"), role=entry.role)
            for tied_name in self._tied_names[name]:
                self.entries[tied_name] = self.unadapted[tied_name] = widened

    def _at_strength(self, update: Update) -> Update:
        return replace(update, scale=update.scale * self.strength)

    def apply_update(
        self, place: Place, piece_type: type[DerivedPiece], operands: Sequence[Operand], **fields: Any
    ) -> None:
        """Replace a tensor, and those tied to it, by a piece that is computed from it and the adapter's `operands`."""
        for tied_name in self._tied_names[place.name]:
            tensor = Operand(tied_name, self.entries[tied_name])
            if prod(tensor.shape):
                part = place.take(tensor)
                changed = place.put(tensor, derive(piece_type, [part, *operands], part.shape, part.dtype, **fields))
                self.entries[tied_name] = replace(tensor.entry, pieces=changed.entry.pieces, storage=None)

    def untie(self, name: str) -> None:
        """Take a weight out of the set that it shares, and give it one of its own."""
        if len(self._tied_names[name]) > 1 and not name.endswith(".bias"):
            self._tied_names[name].discard(name)
            self._tied_names[name] = {name}
            self._untied.add(name)

    @property
    def has_separate_t5_head(self) -> bool:
        """Whether it is a T5 with a head of its own, which transformers 5 calls tied all the same."""
        is_t5 = self.model_config.get("model_type") in T5_MODEL_TYPES
        return is_t5 and "lm_head.weight" in self.base.entries and "lm_head.weight" not in self._tied_at_first

    def is_input_embedding(self, adapter_name: str) -> bool:
        """Return whether a tensor is that of the module which `get_input_embeddings` gives in transformers."""
        return self.find(adapter_name) == self._ties.input_embedding

    def are_tied(self, names: Collection[str]) -> bool:
        """Return whether any two of the adapter's tensors are one parameter."""
        found = [name for adapter_name in names if (name := self.find(adapter_name)) in self.entries]
        return len({id(self._tied_names[str(name)]) for name in found}) < len(found)

    def replace_with_saved(self, adapter_name: str, saved: Operand) -> None:
        """Put a tensor that the adapter saved whole in the place of the base's, and of those tied to it."""
        if found := self.require(adapter_name):
            for tied_name in self._tied_names[found]:
                self._replace(tied_name, saved)

    def replace_module_to_save(self, adapter_name: str, saved: Operand) -> None:
        """Put in a tensor of `modules_to_save`, which the base may lack. PEFT trains a copy of such a module."""
        found = self.find(adapter_name)
        if found is None and not self.base.listing_error and not self._is_in_absent_layer(adapter_name):
            self.entries[adapter_name] = _make_saved_entry(saved, saved.dtype)
            self._tied_names[adapter_name] = {adapter_name}
            return
        if found in self.entries and not self.config.ties_saved_embedding:
            self.untie(str(found))
        self.replace_with_saved(adapter_name, saved)

    def finish(self) -> None:
        """Settle which tensors the merged model stores. Raise if no stored tensors can stand for it."""
        embedding = self._ties.embedding
        tied_to_embedding = self._tied_at_first.get(embedding or "", set())
        for name in sorted(self._untied - tied_to_embedding):
            if others := self._tied_at_first[name] - self._untied:
                raise self._untying_error(name, f'"{min(others)}"')
        self.is_untied = not self._untied.isdisjoint(tied_to_embedding)
        if self.is_untied and not self._ties.are_all_known:
            raise self._untying_error(min(self._untied), f"others of a {self.model_config.get('model_type')} model")
        if self.is_untied:
            self.notes.append(f'the adapter unties "{min(self._untied)}", so tensors that were tied are now separate')
        else:
            for name in self._ties.absent:
                del self.entries[name]
        if embedding:
            self._follow_vocabulary(self.base.entries[embedding].shape[0], self.entries[embedding].shape[0])

    def list_changed(self) -> set[str]:
        """Return the names of the tensors that the adapter has changed or added."""
        return {name for name, entry in self.entries.items() if entry is not self.base.entries.get(name)}

    def _untying_error(self, name: str, others: str) -> CkptoolError:
        cause = f"the adapter changes it apart from {others}, to which the model ties it, so it cannot be merged"
        return UnsupportedError(cause, path=self.base.path, tensor=name)

    def _follow_vocabulary(self, old_size: int, size: int) -> None:
        """Resize what transformers resizes with the embedding, but PEFT does not save: the biases of the logits."""
        for name, entry in self.base.entries.items():
            rows = self.entries[name].shape[:1]
            if entry.shape[:1] == (old_size,) and rows != (size,) and is_head(name):
                raise self.misfit_error(name, f"it leaves the embedding with {size} rows, and the head with {rows[0]}")
        if size == old_size:
            return
        for name, entry in list(self.entries.items()):
            is_bias = name.endswith("final_logits_bias") or is_head(re.sub(r"bias$", "weight", name))
            if is_bias and name.endswith("bias") and entry.shape[-1:] == (old_size,) and entry.pieces:
                shape = (*entry.shape[:-1], size)
                piece = PaddedPiece(entry.pieces[0].file, (0,) * len(shape), shape, operands=[Operand(name, entry)])
                nbytes = prod(shape) * DTYPES[entry.dtype].item_bytes
                self.entries[name] = replace(entry, shape=shape, pieces=[piece], nbytes=nbytes, storage=None)

    def _is_in_absent_layer(self, adapter_name: str) -> bool:
        """Return whether only the layer's number is wrong, as when the adapter names layer 40 and the base has 32."""
        stem = _NUMBER.sub("0", self.names.renaming.apply(adapter_name))
        return any(_NUMBER.sub("0", stored) == stem for stored in self.base.entries)

    def _replace(self, name: str, saved: Operand) -> None:
        entry = self.entries[name]
        if name.endswith(".weight") and saved.dtype in FLOAT_DTYPES and self.holds_codes(name):
            raise self.quantized_error(name)
        if saved.shape != entry.shape:
            if not _is_resized(name, entry.shape, saved.shape):
                raise self.misfit_error(name, f"it has the shape {list(saved.shape)}, and the base {list(entry.shape)}")
            if name not in self._ties.absent:
                self.notes.append(f'the adapter resizes "{name}" from {entry.shape[0]} to {saved.shape[0]} rows')
        dtype = entry.reads_as or entry.dtype
        is_cast = dtype in FLOAT_DTYPES and saved.dtype in FLOAT_DTYPES
        self.entries[name] = replace(_make_saved_entry(saved, dtype if is_cast else saved.dtype), role=entry.role)


def list_config_changes(model: AdaptedModel) -> dict[str, int]:
    """Return the new value of each setting in the base's `config.json` that no longer holds after the merge."""
    changes: dict[str, int] = _list_changes_of_ties(model) if model.is_untied else {}
    for name, entry in model.entries.items():
        before = model.base.entries.get(name)
        if len(entry.shape) != 2 or (before and before.shape == entry.shape):
            continue
        if before and is_embedding(name):
            changes["vocab_size"] = entry.shape[0]
            if model.model_config.get("decoder_vocab_size") == before.shape[0]:  # Marian's head has this many rows.
                changes["decoder_vocab_size"] = entry.shape[0]
        elif _CLASSIFIER.fullmatch(name):
            changes["num_labels"] = entry.shape[0]
    return changes


def _list_changes_of_ties(model: AdaptedModel) -> dict[str, int]:
    """Return the settings that untie the embedding, and change nothing else that the model computes."""
    config = model.model_config
    if config.get("model_type") not in T5_MODEL_TYPES:
        return {TIE_KEY: False}
    if config.get("model_type") == "switch_transformers":
        return {}  # Its only switch for the scaling is the tie, which transformers skips for tensors that differ.
    is_scaled = config.get("scale_decoder_outputs", is_head_tied(config) is not False)
    # Without this key, `"tie_word_embeddings": false` would switch the scaling off. mT5 never scales.
    return {TIE_KEY: False} | ({} if config["model_type"] == "mt5" else {"scale_decoder_outputs": is_scaled})


def _is_resized(name: str, stored: Sequence[int], saved: Sequence[int]) -> bool:
    """Return whether two shapes differ only in the number of tokens or labels."""
    as_weight = re.sub(r"bias$", "weight", name)
    is_resizable = is_embedding(name) or is_head(as_weight) or _RESIZABLE_HEAD.search(name)
    return bool(is_resizable) and len(stored) == len(saved) and stored[1:] == saved[1:] and saved[0] > 0


def _make_saved_entry(saved: Operand, dtype: str) -> Entry:
    shape = saved.shape
    if dtype not in DTYPES or not saved.entry.pieces:
        return saved.entry
    piece = SavedPiece(saved.entry.pieces[0].file, (0,) * len(shape), shape, operands=[saved], dtype_name=dtype)
    return Entry(dtype, shape, [piece], nbytes=prod(shape) * DTYPES[dtype].item_bytes)
