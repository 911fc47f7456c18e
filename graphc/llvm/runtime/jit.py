"""From LLVM IR to loaded machine code. The only module that calls llvmlite."""

from __future__ import annotations

import hashlib
import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from graphc.errors import BackendError
from graphc.llvm.emit.builder import Module
from graphc.llvm.plan.machine import INSTRUCTION_SETS, Target
from graphc.llvm.runtime import cache as disk_cache
from graphc.llvm.runtime.compiler_thread import off_main_thread

_ADDRESSING = {"codemodel": "large", "reloc": "static"}
"""Whole 64-bit addresses. The JIT maps code and constants apart, at any distance from each other
and from the C library, and aborts the process if a shorter address does not reach."""
_library_numbers = itertools.count()
_trackers: dict[weakref.ref[Library], Any] = {}
"""What keeps each library's code loaded. Dropping one calls llvmlite, so `load` does it."""


class Library:
    """The addresses of functions, by name. Once it is dropped, the next `load` frees the code."""

    def __init__(self, addresses: dict[str, int]) -> None:
        self._addresses = addresses

    def __getitem__(self, name: str) -> int:
        return self._addresses[name]


@cache
@off_main_thread
def _host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # not every system says
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def target() -> Target:
    """The host's CPU, or the family that `GRAPHC_ISA` names."""
    host, name = _host(), os.environ.get("GRAPHC_ISA", "")
    if not name:
        return host
    usable = {
        family: chosen._replace(triple=host.triple)
        for family, chosen in INSTRUCTION_SETS.items()
        if (chosen.is_x86, chosen.is_arm) == (host.is_x86, host.is_arm)
        and (host.is_arm or all(host.has(feature[1:]) for feature in chosen.features.split(",")))
    }
    if name not in usable:
        raise BackendError(f"GRAPHC_ISA is {name!r}, but this CPU runs only {sorted(usable)}.")
    return usable[name]


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def _engine() -> Any:
    _initialize()
    return llvm.create_lljit_compiler()


def _few_passes() -> Any:
    """Tiles leave LLVM little to find, and its usual passes would take as long as all the rest."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


@contextmanager
def _optimized(module: Module) -> Iterator[tuple[Any, Any]]:
    """The module after LLVM's passes, and the machine to emit it with."""
    _initialize()
    triple, cpu, features = module.target
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=2, **_ADDRESSING
    )
    with machine, llvm.create_context() as context, llvm.parse_assembly(str(module), context) as ir:
        ir.data_layout = str(machine.target_data)
        ir.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.loop_interleaving = False  # vectors are explicit
        options.loop_unrolling = False
        builder = llvm.create_pass_builder(machine, options)
        passes = builder.getModulePassManager() if module.is_fine_grained else _few_passes()
        passes.run(ir, builder)
        llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)  # llvmlite itself would leak it
        passes.detach()
        yield ir, machine


@off_main_thread
def object_code(module: Module) -> bytes:
    with _optimized(module) as (ir, machine):
        return bytes(machine.emit_object(ir))


@off_main_thread
def assembly(module: Module) -> str:
    with _optimized(module) as (ir, machine):
        return str(machine.emit_assembly(ir))


@off_main_thread
def load(module: Module, names: Sequence[str]) -> Library:
    for dropped in [library for library in _trackers if library() is None]:
        del _trackers[dropped]
    compiler = llvmlite.__version__, llvm.llvm_version_info, _ADDRESSING, module.target
    key = hashlib.sha256(f"{compiler}\n{module}".encode()).hexdigest()
    code = disk_cache.fetch(key)
    if code is None:
        code = object_code(module)
        disk_cache.keep(key, code)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in names:
        builder.export_symbol(name)
    tracker = builder.link(_engine(), f"graphc{next(_library_numbers)}")
    library = Library({name: int(tracker[name]) for name in names})
    _trackers[weakref.ref(library)] = tracker
    return library
