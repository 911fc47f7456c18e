"""Populations: many compositions of one graph, which run and learn in one call."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, overload

import numpy as np

from graphc.arguments import Names, whole
from graphc.attributes import Strict
from graphc.composing.builder import Builder
from graphc.composing.weights import load_weights
from graphc.composition import Composition, Pickled
from graphc.data.dataset import Results
from graphc.driver import claims
from graphc.driver.backends import checked_backend
from graphc.driver.batched import LOSS
from graphc.driver.gradients import GRADIENT, learned
from graphc.driver.objective import Loss, trace_objective
from graphc.driver.objective.metrics import Metrics
from graphc.driver.objective.penalties import Minimize
from graphc.driver.query import query_for
from graphc.driver.running import RunOptions, run_size
from graphc.errors import InputError
from graphc.interrupts import WeakKeys, ensuring, finishing
from graphc.ir.node import Array
from graphc.learning.optimizers import SGD, Optimizer, checked_optimizer
from graphc.learning.options import Callback, Scales, checked_options, checked_reduction
from graphc.marks import map_each, refuse_marks
from graphc.model import Variable
from graphc.populations import gathering, running
from graphc.populations.histories import Histories
from graphc.populations.members import (
    Members,
    Memory,
    chosen_members,
    repeated,
    with_arrays,
)
from graphc.populations.reading import one_example, read_members
from graphc.populations.task import MemberTask, MemberValidation, numbers_of
from graphc.populations.training import MemberTraining
from graphc.runnable import Mode, Runnable, checked_noise, only_example


class Population(Strict):
    """Copies of compositions that have one graph, and may differ in weights, state and seed.

    Member `i` gives what composition `i` would give alone, to rounding. The methods are a
    composition's, with members on axis 0 of their results. Data and an optimizer's numbers are
    shared by all members, except for what is marked with `gx.each`.
    """

    _remedies: ClassVar = {
        **Runnable._remedies,
        **dict.fromkeys(["lr", "learning_rate"], "Set `population.optimizer.lr`."),
    }

    def __init__(self, members: Iterable[Composition]) -> None:
        nets = _checked_members(members)
        first = _traits(nets[0])
        for number, net in enumerate(nets[1:], 1):
            gathering.require_alike(first, _traits(net), number)
        template, optimizers = copy.deepcopy(nets[0]), [net.optimizer for net in nets]
        for number, net in enumerate(nets):
            net._model.reveal()
            gathering.common_columns(template._model, net._model, number)
        with Variable.lock:
            gathered = gathering.gather([net._model for net in nets], optimizers)
        self._start(template, gathered, optimizers)

    def _start(
        self, template: Composition, members: Members, optimizers: Sequence[Optimizer]
    ) -> Self:
        """The `template` serves only for its graph. There is one optimizer, or one a member."""
        self._template, self._members, template.optimizer = template, members, SGD()
        self._model, self._cache = template._model, template._cache
        self._values: Results = {}
        self._memories: WeakKeys[Optimizer, Memory] = WeakKeys()
        self._optimizers = [x._mapped() for x in optimizers]
        """One for all, unless the members came with optimizers that differ in more than numbers."""
        if gathering.first_unlike(self._optimizers) is None:
            self._optimizers = [gathering.merged(self._optimizers)]
            self._memories.setdefault(self._optimizers[0], members.memory)
        if all(x is optimizers[0] for x in optimizers):  # given it again, they go on as alone
            self._memories.setdefault(optimizers[0], members.memory)
        return self

    @classmethod
    def repeat(cls, net: Composition, size: int) -> Self:
        """`size` copies of `net`. Copy `i` shuffles and draws noise with the seed `net.seed + i`.

        All begin with the same weights. For others, build each member with its own seed.
        """
        if not isinstance(net, Composition):
            raise InputError(
                f"`repeat` copies one Composition, not {type(net).__name__}. For members that are "
                "built apart, call `gx.Population([build(seed) for seed in range(size)])`."
            )
        size, one = whole("size", size, 1), cls([net])
        members = one._members.map(lambda x: repeated(x[0, ...], size))
        members.position["seed"] = members.position["seed"] + np.arange(size, dtype=np.uint64)
        return one._start(one._template, members, [net.optimizer])

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Composition]:
        return map(self._member, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Composition: ...
    @overload
    def __getitem__(self, index: slice | Array | Sequence[int]) -> Self: ...
    def __getitem__(self, index: Any) -> Composition | Self:
        """A copy of one member, or a population of copies of those that a slice, indices or a mask
        choose. Either goes on learning where the members stand."""
        chosen = chosen_members(index, len(self))
        if isinstance(chosen, int):
            return self._member(chosen)
        if not len(chosen):
            raise InputError("this index chooses no member, and a population needs at least one.")
        with Variable.lock:
            members = self._members.select(chosen)
        if len(self._optimizers) > 1:
            optimizers = [self._optimizers[member] for member in chosen]
        else:
            optimizers = [gathering.of_members(self._checked_optimizer(), chosen)]
        template = copy.deepcopy(self._template)
        return type(self).__new__(type(self))._start(template, members, optimizers)

    def _member(self, member: int) -> Composition:
        template, optimizer = self._template, self._optimizer_of(member)
        with Variable.lock:
            model = self._members.model_of(self._model, member)
            gathering.remember(optimizer, model, self._members.memory, member)
        builder = Builder(model, template._builder.layers, template._builder.chosen_outputs)
        net = type(template).__new__(type(template))
        net._start(builder, template._sync, template._retain)
        net.optimizer = optimizer
        return net

    def _optimizer_of(self, member: int) -> Optimizer:
        own = self._optimizers[member] if len(self._optimizers) > 1 else self._checked_optimizer()
        return gathering.of_member(own, member)

    def _checked_optimizer(self) -> Optimizer:
        return checked_optimizer(self.optimizer, len(self))

    @property
    def optimizer(self) -> Optimizer:
        """What `learn` goes on with: the one that it used last, or else the members' own."""
        if (member := gathering.first_unlike(self._optimizers)) is not None:
            raise InputError(
                f"member {member} came with the optimizer {self._optimizers[member]!r}, and member "
                f"0 with {self._optimizers[0]!r}. Pass `learn` one `optimizer` for all."
            )
        return self._optimizers[0]

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        memory = self._memory_of(checked_optimizer(optimizer, len(self)))
        with Variable.lock:
            self._optimizers, self._members.memory = [optimizer], memory

    def _memory_of(self, optimizer: Optimizer) -> Memory:
        return self._memories.setdefault(optimizer, Memory())

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._template.dtype

    @property
    def seeds(self) -> list[int]:
        """Each member's seed."""
        return list(self._members.position["seed"].tolist())

    @property
    def inputs(self) -> list[str]:
        return self._template.inputs

    @property
    def nodes(self) -> list[str]:
        return self._template.nodes

    @property
    def outputs(self) -> list[str]:
        return self._template.outputs

    @outputs.setter
    def outputs(self, names: Names) -> None:
        self._template.outputs = names

    @property
    def values(self) -> Results:
        """The inputs and nodes of the latest minibatches that `sync["values"]` copied, by name."""
        return dict(self._values)

    def state_dict(self) -> dict[str, Array]:
        """Copies of the weights and states, by name, with members on axis 0."""
        names = self._model.variable_names()
        with Variable.lock:
            stacks = self._members.variables
            return {
                name: np.array(stacks[names[variable][0]], order="C")
                for name, variable in self._model.variables.items()
            }

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Copy in arrays or tensors with members on axis 0, or a `gx.each` for any of them.

        `strict` is as for a composition.
        """
        with Variable.lock:
            stacks = self._members.variables
            stacked = with_arrays(self._model, stacks)
            load_weights(stacked, map_each(state_dict, lambda x: x.values), strict=strict)
            stacks.update({name: stacked.variables[name].array for name in stacks})

    def reset_state(self) -> None:
        """Restore each state's first value. Batch norm's statistics stay."""
        with Variable.lock:
            self._members.variables.update(self._members.snapshot().initial)

    def run(
        self,
        inputs: Any,
        *,
        outputs: Names = None,
        minibatch_size: int | None = None,
        batched_results: bool = False,
        seed: int | None = None,
        repeats: int | None = None,
        update_state: bool = True,
        progress: bool | None = None,
        execution_mode: Mode = "llvm",
        device: Any = None,
    ) -> Results:
        """As `Composition.run`, with members on axis 0, ahead of any axis of `repeats`.

        Where a result is ragged, or members differ in their numbers of examples, it is a list by
        member. With a `seed`, all members draw the same noise.
        """
        refuse_marks(locals(), but=["inputs"])
        size = None if minibatch_size is None else whole("minibatch_size", minibatch_size, 1)
        options = RunOptions(size, batched_results, progress, *checked_noise(seed, repeats))
        backend, members = checked_backend(execution_mode, device), self._members
        query = query_for(self._cache, self._template._names(outputs), update_state=update_state)
        data = read_members(self._model, len(self), inputs).checked(query.schema)
        running.check_statistics(query, self._model, members, data, run_size(query, size))
        with claims.in_turn(self._model.variables.values()):
            results, states = running.run(query, members, data, backend, options)
            runs = members.position["runs"] + (seed is None)

            def assign() -> None:
                with Variable.lock:
                    members.variables.update(states)
                    members.position["runs"] = runs
                    members.end_call(self._model)

            finishing(assign)
        return results

    def run_one(
        self,
        example: Any,
        *,
        outputs: Names = None,
        seed: int | None = None,
        repeats: int | None = None,
        update_state: bool = True,
        execution_mode: Mode = "llvm",
        device: Any = None,
    ) -> Results:
        """`run` for one example, or a `gx.each` of them, with no axis of examples in or out."""
        results = self.run(
            one_example(self._model, len(self), example),
            outputs=outputs,
            seed=seed,
            repeats=repeats,
            update_state=update_state,
            progress=False,
            execution_mode=execution_mode,
            device=device,
        )
        for name, by_member in results.items():
            if isinstance(by_member, np.ndarray):
                results[name] = by_member.squeeze(1 if repeats is None else 2)
            else:
                results[name] = [only_example(x, repeats is not None) for x in by_member]
        return results

    def gradients(
        self,
        inputs: Any,
        targets: Any = None,
        *,
        loss: Loss = "mse",
        minimize: Minimize = None,
        reduction: str = "mean",
        execution_mode: Mode = "llvm",
        device: Any = None,
    ) -> tuple[Array, dict[str, Array]]:
        """As `Composition.gradients`: each member's loss, and gradients with members on axis 0."""
        backend, reduction = checked_backend(execution_mode, device), checked_reduction(reduction)
        model, outputs = self._model, self._template._default_names()
        pair = read_members(model, len(self), inputs, targets, outputs)
        objective = trace_objective(self._cache, loss, pair[1], minimize, reduction)
        query = query_for(self._cache, (), objective, training=True)
        data = pair.checked(query.schema, empty="there are no examples to take gradients on.")
        members = self._members.snapshot()
        numbers, scalars = numbers_of(objective, members.memory.most_steps(learned(query)))
        variables = members.variables | numbers
        work = running.Differentiation(query, members, variables, data, backend, reduction)
        found, gradients = work(variables, np.arange(len(self)), scalars), {}
        for variable, names in model.variable_names().items():
            for name in names if model.learns(variable) else ():
                zeros = np.zeros_like(members.variables[names[0]], order="C")
                gradients[name] = zeros + found.get(GRADIENT + names[0], 0)
        return found[LOSS].astype(np.float64), gradients

    def learn(
        self,
        inputs: Any,
        targets: Any = None,
        *,
        loss: Loss = "mse",
        minimize: Minimize = None,
        reduction: str = "mean",
        optimizer: Optimizer | None = None,
        epochs: int = 1,
        minibatch_size: int = 1,
        optimizations_per_minibatch: int = 1,
        shuffle: bool = False,
        max_grad_norm: float | None = None,
        validation: Any = None,
        patience: int | None = None,
        min_delta: float = 0.0,
        restore_best: bool = False,
        metrics: Metrics = None,
        sync: Scales | None = None,
        retain: Scales | None = None,
        batched_results: bool = False,
        callbacks: Mapping[str, Callback] | None = None,
        update_state: bool = True,
        progress: bool | None = None,
        distributed: bool = False,
        execution_mode: Mode = "llvm",
        device: Any = None,
    ) -> Histories:
        """As `Composition.learn`, for every member. It returns a sequence of their histories.

        Each member shuffles, stops early and diverges by itself. One that diverges stops at its
        last good step, with a warning; it is a `DivergenceError` only if all do. With
        `distributed`, the processes of `torchrun` share out the members.
        """
        refuse_marks(locals(), but=["inputs", "targets", "validation", "optimizer"])
        template = self._template
        options = checked_options(locals(), template._sync, template._retain, has_members=True)
        chosen = checked_optimizer(self.optimizer if optimizer is None else optimizer, len(self))
        data, objective, outputs = (inputs, targets), (loss, minimize), template._default_names
        task = MemberTask(self._cache, self._members, outputs, data, objective, options)
        held_out = None if validation is None else MemberValidation(task, validation)

        def learn() -> Histories:
            claims.claim(task, self._model.variables)
            return MemberTraining(self, task, chosen, held_out).run()

        return ensuring(learn, lambda: claims.give_up(task, self._model.variables.values()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, and all that each member needs to go on, to one file for `gx.load`.

        An existing file is replaced atomically.
        """
        from graphc.saving import files

        files.write_atomically(path, self._encoded(None))

    def __getstate__(self) -> Pickled:
        apart: list[Optimizer] = []
        data = self._encoded(apart)
        return (data, *apart) if apart else data

    def _encoded(self, apart: list[Optimizer] | None) -> bytes:
        from graphc.saving import checkpoint, files, members

        with Variable.lock:
            snapshot, optimizers = self._members.snapshot(), self._optimizers
        if len(optimizers) > 1 or gathering.has_marks(self._checked_optimizer()):
            optimizers = [self._optimizer_of(member) for member in range(len(self))]
        graph, weights = checkpoint.describe(self._template._checkpoint())
        description, tensors = members.describe(snapshot, optimizers, apart)
        return files.pack(graph | description, weights | tensors)

    def __setstate__(self, state: Pickled) -> None:
        from graphc.saving import files

        data, *apart = state if isinstance(state, tuple) else (state,)
        with files.refusing("The pickled population"):
            self._resume(*files.unpack(data), apart)

    def _resume(
        self,
        description: Mapping[str, Any],
        tensors: Mapping[str, Array],
        apart: Sequence[Optimizer] = (),
    ) -> Self:
        from graphc.saving import checkpoint, members

        template = Composition._resumed(checkpoint.decode(description, tensors))
        return self._start(template, *members.decode(description, tensors, template._model, apart))

    def __copy__(self) -> Self:
        return self[:]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self[:]

    def __str__(self) -> str:
        return f"A population of {len(self)} members. Each is:\n{self._template}"

    def __repr__(self) -> str:
        return f"<Population of {len(self)}, {self.inputs} to {self.outputs}, {self.dtype}>"


def _checked_members(members: Any) -> list[Composition]:
    if isinstance(members, Composition) or not isinstance(members, Iterable):
        raise InputError(
            f"`Population` takes a list of compositions, not {type(members).__name__}. For copies "
            "of one, call `gx.Population.repeat(net, size)`."
        )
    nets = list(members)
    if not nets:
        raise InputError("a population needs at least one member.")
    for number, net in enumerate(nets):
        if not isinstance(net, Composition):
            raise InputError(f"member {number} must be a Composition, not {type(net).__name__}.")
    return nets


def _traits(net: Composition) -> dict[str, object]:
    defaults = {"the outputs": list(net.outputs), "`sync`": net._sync, "`retain`": net._retain}
    return gathering.traits(net._model) | defaults
