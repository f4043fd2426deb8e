"""Lets a notebook display the results of jobs, although jobs know nothing of `render/`, which lies above them.

A notebook asks the result itself for its HTML or PNG. The result passes the question on to a renderer, which the
package's `__init__.py` supplies. That file imports this one whenever ckptool starts, so this one imports nothing.
"""

from collections.abc import Callable
from typing import Any, Protocol


class Renderer(Protocol):
    """The functions that return a result in a form that notebooks show, or None if it has no such form."""

    def render_html(self, result: Any) -> str | None: ...

    def render_png(self, result: Any) -> bytes | None: ...


class Displayable:
    """The base of a result, with the methods that Jupyter and other notebooks look for."""

    __slots__ = ()

    def _repr_html_(self) -> str | None:
        return _load_renderer().render_html(self)

    def _repr_png_(self) -> bytes | None:
        return _load_renderer().render_png(self)


_load_renderer: Callable[[], Renderer]


def set_renderer_loader(load_renderer: Callable[[], Renderer]) -> None:
    """Set the function that gives the renderer. It is first called when a notebook displays a result."""
    global _load_renderer
    _load_renderer = load_renderer
