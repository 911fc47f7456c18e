"""The disk cache of machine code. Whatever goes wrong with it, the code is simply compiled again.

An entry is a checksum followed by an object file. Its name is a hash of all that the code depends
on, and the checksum covers the name, so a damaged or misplaced entry is never loaded.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

MOST_BYTES = 256 << 20
_DIGEST_BYTES = 32
_PREFIX = "llvm-"


def _directory() -> Path:
    """Raises `OSError` unless the folder is there and nobody else can put code in it."""
    root = os.environ.get("GRAPHC_CACHE_DIR") or platformdirs.user_cache_dir("graphc")
    if (root := os.path.expanduser(root)).startswith("~"):
        raise FileNotFoundError(f"there is no home folder for {root}")
    user = os.geteuid() if hasattr(os, "geteuid") else None
    directory = Path(root) / ("objects" if user is None else f"objects-{user}")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.lstat()
    if user is not None and (status.st_uid != user or status.st_mode & 0o022):
        raise PermissionError(f"others can write to {directory}")
    return directory


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def fetch(key: str) -> bytes | None:
    try:
        path = _directory() / f"{_PREFIX}{key}"
        entry = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # entries are evicted by last use
    code = entry[_DIGEST_BYTES:]
    return code if entry[:_DIGEST_BYTES] == _checksum(key, code) else None


def keep(key: str, code: bytes) -> None:
    with suppress(OSError):
        directory = _directory()
        descriptor, temporary = tempfile.mkstemp(prefix=_PREFIX, dir=directory)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(temporary, directory / f"{_PREFIX}{key}")
        finally:
            Path(temporary).unlink(missing_ok=True)
        _evict(directory)


def _evict(directory: Path) -> None:
    entries = []
    for entry in os.scandir(directory):
        with suppress(OSError):  # another process may be evicting too
            if entry.name.startswith(_PREFIX):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MOST_BYTES:
            Path(path).unlink(missing_ok=True)
