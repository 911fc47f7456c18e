"""Makes inputs like the user's in other sizes: other numbers of examples, or other lengths."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import TypeAlias

import torch
from torch import Tensor

from graphc.importers.torch.batch import Batch
from graphc.ir.leaves import EXAMPLES

Sizes: TypeAlias = Mapping[str, int]
"""The length of each ragged axis in one example, or under `EXAMPLES` the number of examples."""

_BRIEF = 24
"""A module is tried on this many rows at first, so that long examples take no longer to import."""
_SHORTEST = 4
"""With fewer rows, a size that is computed from the length is soon 1, which broadcasts."""


class Sampler:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        lengths = [[x[i] for x in batch.lengths.values()] for i in range(batch.count)]
        ranks = [(min(x, default=1) > 0, sum(x)) for x in lengths]
        self._longest = max(range(batch.count), key=ranks.__getitem__)
        self._whole = [i for i, (has_rows, _) in enumerate(ranks) if has_rows] or [self._longest]

    def sizes_to_trace(self, avoided: Collection[int]) -> Iterator[Sizes]:
        """Brief ones first, and last those of the user's own example.

        The brief ones differ from each other and from the `avoided`, so that no sizes are equal
        by chance.
        """
        if not self._batch.is_single:
            yield {EXAMPLES: max(self._batch.count, 2)}  # export takes a size of 1 for a constant
            return
        own = {axis: x[self._longest] for axis, x in self._batch.lengths.items()}
        most = _BRIEF
        while own and (most == _BRIEF or most < max(own.values())):
            sizes: dict[str, int] = {}
            for axis, length in own.items():
                top = max(min(length, most), _SHORTEST)
                free = {*range(_SHORTEST, 2 * most + len(own))} - {*avoided, *sizes.values()}
                sizes[axis] = min(free, key=lambda n: (n > top, abs(n - top)), default=top)
            if sizes != own:
                yield sizes
            most *= 4
        yield own

    def plain(self, sizes: Sizes) -> dict[str, Tensor]:
        """The user's own numbers, with examples on axis 0."""
        if self._batch.is_single:
            return self._example(self._longest, sizes)
        return self._examples(torch.arange(sizes[EXAMPLES], device="cpu"))

    def random(self, sizes: Sizes, generator: torch.Generator) -> dict[str, Tensor]:
        """Other examples each time. Floats that would repeat are moved, since ties hide faults."""

        def shuffled(count: int) -> Tensor:
            return torch.randperm(count, generator=generator, device="cpu")

        if self._batch.is_single:
            number = self._whole[shuffled(len(self._whole))[0]]
            inputs = self._example(number, sizes)
        else:
            count = sizes[EXAMPLES]
            inputs = self._examples(shuffled(max(count, self._batch.count))[:count])
        for name, x in inputs.items():
            if x.is_floating_point():
                examples, _, axis = self._batch.inputs[name]
                rows = torch.as_tensor(examples[number] if axis else examples)
                shares = torch.randn(x.shape, generator=generator, device="cpu").to(x).sigmoid()
                if (rows == rows[:1]).all():  # such as `torch.zeros`
                    inputs[name] = torch.where(x == 0, 1, x) * shares
                elif axis:
                    x[:, len(rows) :] *= shares[:, len(rows) :]
        return inputs

    def _examples(self, numbers: Tensor) -> dict[str, Tensor]:
        rows, inputs = numbers % self._batch.count, self._batch.inputs.items()
        return {name: torch.as_tensor(x.examples)[rows].contiguous() for name, x in inputs}

    def _example(self, number: int, sizes: Sizes) -> dict[str, Tensor]:
        """One example, with its rows cut off or repeated."""
        inputs = {}
        for name, (examples, _, axis) in self._batch.inputs.items():
            x = examples[number]
            if axis:
                x = x if len(x) else x.new_zeros(1, *x.shape[1:])
                x = x[torch.arange(sizes[axis], device="cpu") % len(x)]
            for other, is_its_length in self._bounds[name].items():
                if is_its_length:
                    x = torch.full_like(x, sizes[other])
                elif sizes[other] < self._batch.lengths[other][number]:
                    x = (x.long() % max(sizes[other], 1)).to(x.dtype)
            if axis and (divided := self._divided.get(name)):
                x = _offsets(
                    examples[number], len(x), self._batch.lengths[divided][number], sizes[divided]
                )
            inputs[name] = x[None].clone(memory_format=torch.contiguous_format)
        return inputs

    @cached_property
    def _bounds(self) -> dict[str, dict[str, bool]]:
        """For each input, the axes that its integers may index, and whether it is their length."""
        bounds: dict[str, dict[str, bool]] = {name: {} for name in self._batch.inputs}
        for name, (examples, _, own) in self._batch.inputs.items():
            if examples[0].is_floating_point() or examples[0].dtype == torch.bool:
                continue
            for axis, lengths in self._batch.lengths.items():
                pairs = [(x.long(), n) for x, n in zip(examples, lengths, strict=True)]
                if all((x <= n).all() for x, n in pairs):
                    bounds[name][axis] = not own and all((x == n).all() for x, n in pairs)
        return bounds

    @cached_property
    def _divided(self) -> dict[str, str]:
        """For each input that rises from 0, as offsets do, another axis that it may divide."""
        return {
            name: axis
            for name, (examples, _, own) in self._batch.inputs.items()
            for axis in self._bounds[name].keys() - {own}
            if all(
                x.dim() == 1 and x[:1].tolist() == [0] and (x[1:] >= x[:-1]).all() for x in examples
            )
        }


def _offsets(given: Tensor, count: int, old_length: int, length: int) -> Tensor:
    """`count` of them, which still rise, and still reach the end of the axis if they did."""
    x = given[torch.arange(count, device="cpu") * (len(given) - 1) // max(count - 1, 1)]
    return torch.where(x == old_length, length, x.clamp(max=max(length - 1, 0)))
