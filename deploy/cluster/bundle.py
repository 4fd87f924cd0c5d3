"""The bundle that each host is sent: the running version's code, the user's modules, and the requirements."""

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
EXTRAS = ("atari", "gcs", "minatar", "s3")
MAX_MODULE_BYTES = 64 * 2**20
# Pinned to the launching machine's version on every host, because hosts exchange these libraries' pickles.
SAME_VERSION = ("ray",)


def make_bundle(modules: Sequence[Path], extras: Sequence[str]) -> dict[str, Any]:
    """Return the arguments of `HostAgent.install`, but for `pip`. The version is a hash of the code."""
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
    """Return every file under `roots` in base64, by its path from the root's parent."""
    files = {}
    size = 0
    for root in roots:
        for path in _files(root):
            size += path.stat().st_size
            if size > MAX_MODULE_BYTES:
                raise InputError(f"modules: with {path} they are past the limit of {MAX_MODULE_BYTES:,} bytes")
            files[str(path.relative_to(root.parent))] = base64.b64encode(path.read_bytes()).decode()
    return files


def _files(path: Path) -> Iterator[Path]:
    """Walk `path`, leaving out hidden files, `__pycache__` and links to folders."""
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in path.iterdir():
            if not child.name.startswith((".", "__pycache__")) and not (child.is_symlink() and child.is_dir()):
                yield from _files(child)


def _requirements(extras: Sequence[str]) -> list[str]:
    """Return Repertory's requirements with those of `extras`, as arguments for pip."""
    for extra in extras:
        if extra not in EXTRAS:
            raise unknown("extra", extra, EXTRAS)
    wanted = {f"{name}=={importlib.metadata.version(name)}" for name in SAME_VERSION}
    for declared in importlib.metadata.requires("repertory") or ():
        requirement = Requirement(declared)
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in extras):
            without_marker, _, _ = str(requirement).partition(";")
            wanted.add(without_marker.strip())
    return sorted(wanted)
