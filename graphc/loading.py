"""`gx.load`."""

from __future__ import annotations

import os
from typing import Any

from graphc.composition import Composition
from graphc.population import Population


def load(path: str | os.PathLike[str]) -> Any:
    """The composition or the population that `save` wrote.

    The file is verified, and no code in it is run.
    """
    from graphc.saving import checkpoint, files, members

    with files.refusing(repr(os.fspath(path))):
        description, tensors = files.unpack(files.read(path))
        if members.KEY in description:
            return Population.__new__(Population)._resume(description, tensors)
        return Composition._resumed(checkpoint.decode(description, tensors))
