"""What each host is sent: this very version's code, the user's modules, and the requirements."""

import base64
import hashlib
import importlib.metadata
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from protocol.errors import InputError, unknown

PACKAGES = ("actors", "deploy", "learner", "protocol", "replay_server", "repertory")
EXTRAS = ("atari", "minatar")
MAX_MODULE_BYTES = 64 * 2**20
# Hosts exchange these libraries' pickles.
SAME_VERSION = ("ray",)


def shipment(modules: Sequence[Path], extras: Sequence[str]) -> dict[str, Any]:
    specs = [importlib.util.find_spec(name) for name in PACKAGES]
    code = _pack([Path(spec.origin).parent for spec in specs if spec and spec.origin])
    names = [module.name for module in modules]
    for module in modules:
        if not module.exists():
            raise InputError(f"modules: {module} does not exist")
        if module.name.removesuffix(".py") in PACKAGES or names.count(module.name) > 1:
            raise InputError(f"modules: {module} has the name of another module, or of one of Repertory's packages")
    version = hashlib.sha256(repr(sorted(code.items())).encode()).hexdigest()[:12]
    return {"code": code, "version": version, "modules": _pack(modules), "requirements": _requirements(extras)}


def _pack(roots: Sequence[Path]) -> dict[str, str]:
    files, size = {}, 0
    for root in roots:
        for path in _files(root):
            if (size := size + path.stat().st_size) > MAX_MODULE_BYTES:
                raise InputError(f"modules: with {path} they are past the limit of {MAX_MODULE_BYTES:,} bytes")
            files[str(path.relative_to(root.parent))] = base64.b64encode(path.read_bytes()).decode()
    return files


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in path.iterdir():
            if not child.name.startswith((".", "__pycache__")) and not (child.is_symlink() and child.is_dir()):
                yield from _files(child)


def _requirements(extras: Sequence[str]) -> list[str]:
    for extra in set(extras).difference(EXTRAS):
        raise unknown("extra", extra, EXTRAS)
    declared = map(Requirement, importlib.metadata.requires("repertory") or ())
    wanted = [one for one in declared if not one.marker or any(one.marker.evaluate({"extra": e}) for e in extras)]
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in SAME_VERSION]
    return sorted({str(one).partition(";")[0].strip() for one in wanted}.union(pins))
