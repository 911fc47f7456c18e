"""The container: a safetensors file with a version, a JSON description and a checksum."""

from __future__ import annotations

import hashlib
import io
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from graphc.errors import GraphcError, InputError
from graphc.ir.node import Array, IRError

FORMAT = "graphc"
VERSION = 4
_MIGRATIONS: dict[int, Callable[[Any], Any]] = {
    1: lambda old: {"columns": {}, **old},
    2: lambda old: old,
    3: lambda old: old,
}
"""By version: turns a description into one of the next version."""
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


def pack(description: Mapping[str, Any], tensors: Mapping[str, Array]) -> bytes:
    text = json.dumps(description, separators=(",", ":"))
    dense = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    metadata = {"format": FORMAT, "version": str(VERSION), "composition": text}
    return safetensors.numpy.save(dense, {**metadata, "checksum": _checksum(text, dense)})


def unpack(data: bytes) -> tuple[Any, dict[str, Array]]:
    metadata = _metadata(io.BytesIO(data))
    try:
        tensors = safetensors.numpy.load(data)
    except safetensors.SafetensorError as error:
        raise InputError(f"it is truncated or damaged ({error}).") from None
    if _checksum(metadata["composition"], tensors) != metadata["checksum"]:
        raise InputError("it is damaged: its checksum does not match its contents.")
    description = json.loads(metadata["composition"])
    for version in range(int(metadata["version"]), VERSION):
        description = _MIGRATIONS[version](description)
    return description, tensors


def _checksum(text: str, tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return digest.hexdigest()


def _metadata(file: BinaryIO) -> dict[str, str]:
    length = int.from_bytes(file.read(8), "little")
    header = file.read(length) if length <= _LONGEST_HEADER else b""
    if not header.startswith(b"{"):
        raise InputError("it is not a safetensors file, as `net.save` writes, or it is truncated.")
    if len(header) < length:
        raise InputError("it is truncated.")
    metadata: dict[str, str] = json.loads(header).get("__metadata__") or {}
    if metadata.get("format") != FORMAT:
        raise InputError(
            "it is a safetensors file that graphc did not write. For weights alone, read it with "
            "`safetensors.numpy.load_file` and call `net.load_state_dict`."
        )
    if metadata.get("version") not in [str(x) for x in (*_MIGRATIONS, VERSION)]:
        raise InputError(
            f"it has format version {metadata.get('version')}, and this graphc reads versions "
            f"1 to {VERSION}. Upgrade graphc to read newer files."
        )
    return metadata


def read(path: str | os.PathLike[str]) -> bytes:
    with open(path, "rb") as file:
        _metadata(file)  # a foreign file is refused before it is read whole
        file.seek(0)
        return file.read()


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """After a failure or a kill at any point, `path` holds its old contents or all of `data`."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".graphc-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            with suppress(OSError):  # a new file keeps the default permissions
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.filename is not None:
            error.filename = os.fspath(path)  # the draft's name would mean nothing to the caller
        raise
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can flush a directory
        directory = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


@contextmanager
def refusing(source: str) -> Iterator[None]:
    """Whatever is wrong with saved data becomes one `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source} cannot be loaded: {error}") from None
    except (GraphcError, IRError) as error:
        reason = f"its graph does not verify: {str(error).splitlines()[0].rstrip('.')}"
        raise InputError(f"{source} cannot be loaded: {reason}.") from None
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as e:
        raise InputError(f"{source} cannot be loaded: it is damaged ({e!r}).") from e
