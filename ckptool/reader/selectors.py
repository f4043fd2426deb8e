"""Matches selectors, which say what tensors a job takes: each is a name or a glob, with or without a NumPy index."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias, get_args

from msgspec import Struct

from ckptool.errors import NotFoundError, SelectionError, UsageError
from ckptool.formats.shards import WantedNames
from ckptool.reader.checkpoint import Checkpoint, Namespace, explain_absence
from ckptool.reader.tensor import Tensor
from ckptool.tensors.names import Role, glob_matcher, is_glob
from ckptool.tensors.selection import Selection, parse_index, select_all

Match: TypeAlias = tuple[str, str | None]
"""The name of a tensor, and the index that applies to it if there is one."""


class Selected(Struct):
    """One tensor that the selectors matched, and the part of it that they select."""

    tensor: Tensor
    selection: Selection
    index: str | None = None
    """The index as the user wrote it, without the brackets."""


class Selectors(Struct, frozen=True):
    """What a job's arguments select. With no selector, that is every tensor. States save these fields."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    index: str | None = None
    """The index that applies to every match."""
    roles: tuple[str, ...] = ()
    """The only roles that are selected, if there are any."""

    @classmethod
    def of(
        cls,
        include: str | Iterable[str],
        exclude: str | Iterable[str],
        index: str | None = None,
        role: str | Iterable[str] = (),
    ) -> Selectors:
        """Return the selectors for a job's arguments. A malformed index or an unknown role is refused here."""
        if index is not None:
            index = index.strip().removeprefix("[").removesuffix("]")
            parse_index(index)
        roles = tuple(sorted(set(map(_parse_role, _as_tuple(role)))))
        return cls(_as_tuple(include), _as_tuple(exclude), index, roles)

    @property
    def is_narrowed(self) -> bool:
        """Whether a selector may leave out a tensor."""
        return bool(self.include or self.exclude or self.roles)

    @property
    def wanted_names(self) -> WantedNames:
        """The names that each selector may stand for: its whole text, and its text without the index.

        If the checkpoint has one name of each, no other tensor is selected, so only their shards need to be opened.
        """
        if self.exclude or self.roles:  # It takes all the names to tell roles, and to warn of an unused glob.
            return []
        wanted_names = []
        for text in self.include:
            name, index = _split_index(text)
            wanted_names.append([text] if index is None or _find_index_error(index) else [text, name])
        return wanted_names

    def match(self, names: Namespace, *, strict: bool = False) -> list[Match]:
        """Return the selected names with their indexes, in the order of the selectors.

        With `strict`, a glob that may have matched lost tensors is refused. Without it, repeats are dropped.
        """
        matches: list[Match] = []
        if self.include:
            for text in self.include:
                matches += self._match_selector(names, text, strict)
            if not strict:
                matches = list(dict.fromkeys(matches))
        else:
            matches = [(name, self.index) for name in names]
            if strict:
                self._require_nothing_lost(names, "*")
        if self.exclude and matches:
            kept = set(self.without_excluded(name for name, _ in matches))
            matches = [(name, index) for name, index in matches if name in kept]
            if not matches:
                raise NotFoundError("`exclude=` leaves no tensor", path=names.path)
        if self.roles and matches:
            roles = [names.role_of(name) for name, _ in matches]
            matches = [match for match, role in zip(matches, roles, strict=True) if role in self.roles]
            if not matches:
                present_roles = sorted(set(roles))
                raise NotFoundError(
                    "`role=` leaves no tensor", path=names.path, hint=f"Present: {', '.join(present_roles)}."
                )
        return matches

    def resolve(self, checkpoint: Checkpoint, *, strict: bool = False) -> list[Selected]:
        """Return the tensor and the selection for each match."""
        wanted_names = self.wanted_names
        catalog = checkpoint.open_wanted(wanted_names)
        if wanted_names and all(any(name in catalog for name in names) for names in wanted_names):
            matches = self.match(catalog, strict=strict)
        else:
            matches = self.match(checkpoint, strict=strict)
        resolved = []
        for name, index in matches:
            tensor = Tensor(checkpoint, name, catalog)
            selection = select_all(tensor.entry.shape) if index is None else tensor.select(parse_index(index))
            resolved.append(Selected(tensor, selection, index))
        return resolved

    def would_match(self, names: Namespace, candidates: Iterable[str]) -> list[str]:
        """Return those of `candidates` that would be selected, whether or not `names` has them."""
        globs = set(self.include or ["*"])
        globs |= {_split_index(text)[0] for text in self.include}
        matchers = [glob_matcher(glob) for glob in globs]
        matching = [name for name in self.without_excluded(candidates) if any(matches(name) for matches in matchers)]
        return [name for name in matching if self._has_wanted_role(names, name)]

    def is_open_ended(self, names: Namespace) -> bool:
        """Return whether the selectors could match tensors whose names are not known."""
        return not self.include or any(is_glob(text) and text not in names for text in self.include)

    def without_excluded(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that no glob in `exclude` matches."""
        for glob in self.exclude:
            is_excluded = glob_matcher(glob)
            names = [name for name in names if not is_excluded(name)]
        return list(names)

    def _has_wanted_role(self, names: Namespace, name: str) -> bool:
        return not self.roles or names.role_of(name) in self.roles

    def _match_selector(self, names: Namespace, text: str, strict: bool) -> list[Match]:
        """Return the matches of one selector. Brackets are common in names, so an exact name is tried first."""
        if text in names:
            return [(text, self.index)]
        stem, index = _split_index(text)
        index_error = None if index is None else _find_index_error(index)
        has_index = index is not None and index_error is None
        if has_index:
            if self.index is not None:
                raise UsageError(f'"{text}" has an index already, so `index=` cannot apply to it')
            found = [stem] if stem in names else self._match_glob(names, stem, strict)
            if found:
                return [(name, index) for name in found]
        if found := self._match_glob(names, text, strict):
            return [(name, self.index) for name in found]
        if index_error and (stem in names or self._match_glob(names, stem, strict=False)):
            index_error.path = names.path
            raise index_error.for_tensor(stem)
        raise explain_absence(names, stem if has_index else text)

    def _match_glob(self, names: Namespace, text: str, strict: bool) -> list[str]:
        if not is_glob(text):
            return []
        found = list(filter(glob_matcher(text), names))
        if strict or not found:
            self._require_nothing_lost(names, text)
        return found

    def _require_nothing_lost(self, names: Namespace, glob: str) -> None:
        """Raise if damage has taken, or may have taken, a tensor that `glob` would match."""
        lost = self.without_excluded(filter(glob_matcher(glob), names.lost))
        if lost := [name for name in lost if self._has_wanted_role(names, name)]:
            first = min(lost)
            raise names.lost[first].for_tensor(first)
        if names.listing_error:
            error = names.listing_error.for_tensor(None)
            error.cause += f', so "{glob}" may match tensors that are lost'
            error.hint = "Intact tensors can still be read by their exact names."
            raise error


def _as_tuple(texts: str | Iterable[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def _parse_role(text: str) -> str:
    """Return the role that `text` names, in any case and in the plural too."""
    role = text.strip().lower().removesuffix("s")
    if role not in get_args(Role):
        raise UsageError(f'no role is called "{text}"', hint=f"Choose from {', '.join(get_args(Role))}.")
    return role


def _split_index(text: str) -> tuple[str, str | None]:
    """Return `w` and `0, :4` for `w[0, :4]`. Text that does not end in brackets has no index."""
    stem, bracket, index = text.removesuffix("]").rpartition("[")
    return (stem, index) if bracket and text.endswith("]") else (text, None)


def _find_index_error(index: str) -> SelectionError | None:
    try:
        parse_index(index)
    except SelectionError as error:
        return error
    return None
