"""Values nested in tuples, lists and dicts, as carries may be. None holds no value."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from graphc.tracing.blame import shape_error


def _is_branch(tree: Any) -> bool:
    """A list of plain numbers is an array, as it is everywhere else."""
    if isinstance(tree, list):
        return not tree or any(not _is_literal(item) for item in tree)
    return isinstance(tree, tuple | dict)


def _is_literal(item: Any) -> bool:
    return isinstance(item, int | float) or (isinstance(item, list) and not _is_branch(item))


def leaves(tree: Any) -> list[Any]:
    return leaves_like(tree, tree, "")


def leaves_like(template: Any, tree: Any, what: str) -> list[Any]:
    """The leaves of `tree`, which must be nested as `template` is."""
    found: list[Any] = []
    stack = [(template, tree)]
    while stack:
        model, part = stack.pop()
        if isinstance(model, dict):
            fits = isinstance(part, dict) and part.keys() == model.keys()
            stack += [(model[key], part[key]) for key in reversed(model)] if fits else []
        elif _is_branch(model):
            fits = isinstance(part, tuple | list) and len(part) == len(model)
            stack += zip(model[::-1], part[::-1], strict=True) if fits else []
        else:
            is_array = not _is_branch(part) or (isinstance(model, list) and isinstance(part, list))
            fits = (model is None) == (part is None) and is_array
            found += [] if part is None else [part]
        if not fits:
            raise shape_error(
                f"{what} is {_outline(tree)} where {_outline(template)} is needed",
                "Nest both in the same way",
            )
    return found


def rebuilt(template: Any, new_leaves: Iterable[Any]) -> Any:
    """`template` with other leaves."""
    return _fill(template, iter(new_leaves))


def _fill(template: Any, remaining: Iterator[Any]) -> Any:
    if isinstance(template, dict):
        return {key: _fill(part, remaining) for key, part in template.items()}
    if _is_branch(template):
        parts = [_fill(part, remaining) for part in template]
        return getattr(template, "_make", type(template))(parts)  # `_make` builds a named tuple
    return None if template is None else next(remaining)


def _outline(tree: Any) -> str:
    return repr(rebuilt(tree, [...] * len(leaves(tree)))).replace("Ellipsis", "value")
