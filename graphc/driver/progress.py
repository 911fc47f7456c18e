"""The progress bar."""

from __future__ import annotations

import sys
import time
from typing import Any, Self

from graphc.interrupts import keeping_interrupts

QUIET_SECONDS = 1.0


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """With `wanted=None`, it appears on a terminal or in a notebook once a call has lasted."""

    def __init__(self, wanted: bool | None, total: int | None = None, unit: str = "step") -> None:
        self._wanted = wanted
        self._total = total
        self._unit = unit
        self._began = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        self.show(0)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            with keeping_interrupts():  # a bar has a finalizer
                self._bar.close()
                self._bar = None

    @property
    def visible(self) -> bool:
        if self._wanted is None and time.monotonic() - self._began >= QUIET_SECONDS:
            self._wanted = _is_watched()
        return bool(self._wanted)

    def show(self, done: int, note: str = "") -> None:
        if not self.visible:
            return
        if self._bar is None:
            self._open(done)
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)

    @keeping_interrupts()
    def _open(self, done: int) -> None:
        from tqdm.auto import tqdm

        self._bar = tqdm(total=self._total, initial=done, unit=self._unit, dynamic_ncols=True)
