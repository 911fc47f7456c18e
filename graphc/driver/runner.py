"""A composition's session of a compiled program, kept in step with the model's variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from graphc.driver.cache import ModelCache
from graphc.driver.compiled import Compiled
from graphc.errors import BackendError
from graphc.ir.node import Array
from graphc.ir.program import Block
from graphc.model import Variable

_MOST_IDLE = 4
STEP_TOO_LARGE = (
    "one step needs more memory than this machine can give. Use a smaller minibatch_size, or "
    "shorter examples."
)


class Runner:
    """A session, and which version of each variable it was last given."""

    def __init__(self, compiled: Compiled) -> None:
        self.compiled, self.session = compiled, compiled.executable.start()
        self._needed = compiled.variables
        self._updated = compiled.updated
        self._versions: dict[str, int] = {}

    @classmethod
    def acquire(cls, cache: ModelCache, compiled: Compiled) -> Runner:
        """One of the composition's idle runners, or else a new one."""
        idle: list[Runner] = cache.get(compiled, list)
        try:
            return idle.pop()
        except IndexError:
            return cls(compiled)

    def release(self, cache: ModelCache) -> None:
        """Keep it for a later call. One that has failed is simply never released."""
        idle: list[Runner] = cache.get(self.compiled, list)
        if len(idle) < _MOST_IDLE:
            idle.append(self)

    def forget(self) -> None:
        """After steps that are not to count: the next `load` writes every variable."""
        self._versions = {}

    def load(self, variables: Mapping[str, Variable]) -> dict[str, Array]:
        """Write those that have changed, and return what was written."""
        known = self._versions
        with Variable.lock:
            changed = {
                name: variables[name].array
                for name in self._needed
                if variables[name].version != known.get(name)
            }
            if not changed:
                return changed
            versions = {name: variables[name].version for name in changed}
        self.session.write(changed)
        known.update(versions)
        return changed

    def run(self, block: Block, outputs: Mapping[str, Array]) -> None:
        try:
            self.session.run(block, outputs)
        except MemoryError as error:
            raise BackendError(STEP_TOO_LARGE) from error

    def store(self, variables: Mapping[str, Variable]) -> None:
        """Read back what the steps of a whole call changed."""
        arrays = self.session.read(self._updated)
        with Variable.lock:
            self.assign(variables, arrays)
            for name in arrays:
                variables[name].end_call()

    def held(self, variables: Mapping[str, Variable]) -> list[str]:
        """Those that the steps change, except for any that was assigned since it was loaded."""
        known = self._versions
        return [name for name in self._updated if variables[name].version == known.get(name)]

    def assign(self, variables: Mapping[str, Variable], arrays: Mapping[str, Array]) -> None:
        """Give the `held` variables the arrays that were read from the session."""
        with Variable.lock:
            for name in self.held(variables):
                variable = variables[name]
                variable.assign(arrays[name])
                self._versions[name] = variable.version

    def defer(self, variables: Mapping[str, Variable], fetch: Callable[[], None]) -> None:
        """Leave the `held` variables in the session until someone reads one."""
        for name in self.held(variables):
            variable = variables[name]
            variable.defer(fetch)
            self._versions[name] = variable.version
