"""Where a mirror can be: in a folder, or through fsspec in a bucket of S3 or Google Cloud Storage."""

import errno
import importlib.util
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from protocol.errors import InputError
from protocol.formats.files import sync

# The extra that each kind of bucket needs, and its package.
CLOUDS = {"s3": ("s3", "s3fs"), "gs": ("gcs", "gcsfs")}
# Ends a bucket's URL to use the machine's own cloud identity, which its metadata service gives out.
MACHINE_IDENTITY = "identity=machine"
ANSWER_SECONDS = 15.0
TRANSFER_SECONDS = 120.0


class Store(Protocol):
    """Objects by name, below one URL. Every failure is an OSError."""

    def names(self, folder: str) -> list[str]:
        """What is directly in `folder`. One that does not exist is empty."""

    def read(self, name: str) -> bytes: ...

    def create(self, name: str, data: bytes) -> None:
        """Store an object, whole or not at all. Raises FileExistsError if there is one, even in a race."""

    def remove(self, names: Sequence[str]) -> None: ...


def checked_url(text: str | os.PathLike[str]) -> str:
    """The one spelling of a mirror's URL, which for a folder is its absolute path. Refuses what cannot be a mirror."""
    url = os.fspath(text).removeprefix("file://")
    scheme, is_url, rest = url.partition("://")
    if url and not is_url:
        return str(Path(url).expanduser().absolute())
    scheme = "gs" if scheme == "gcs" else scheme
    path, _, query = rest.partition("?")
    bucket = path.partition("/")[0]
    if scheme not in CLOUDS or not bucket or query not in ("", MACHINE_IDENTITY) or set(path) & set("*[]#"):
        raise InputError(
            f"a mirror is a folder, s3://BUCKET/PATH or gs://BUCKET/PATH, not {url.partition('?')[0]!r}. "
            f"Only ?{MACHINE_IDENTITY} may follow"
        )
    if "@" in path.rpartition("/")[0] or set(bucket) & set("@:"):
        raise InputError("a mirror's URL takes no login or port. Give them as the store's own clients take them")
    return f"{scheme}://{path.rstrip('/')}" + (f"?{query}" if query else "")


def extra_for(url: str) -> str | None:
    """The extra of Repertory that a checked URL needs, if any."""
    cloud = CLOUDS.get(urlsplit(url).scheme)
    return cloud[0] if cloud else None


def open_store(url: str) -> Store:
    return Bucket(url) if extra_for(url) else Folder(Path(url))


class Folder:
    """A folder that several hosts may share. fsspec's would neither sync a file nor create it atomically."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self, folder: str) -> list[str]:
        try:
            return [path.name for path in (self._path / folder).iterdir()]
        except FileNotFoundError:
            return []

    def read(self, name: str) -> bytes:
        path = self._path / name
        if path.exists() and not path.is_file():
            raise OSError(f"{path} is not a plain file")
        return path.read_bytes()

    def create(self, name: str, data: bytes) -> None:
        path = self._path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        try:
            partial.write_bytes(data)
            sync(partial)
            path.hardlink_to(partial)  # unlike a rename, it fails if the name is taken, also over NFS
        finally:
            partial.unlink(missing_ok=True)
        sync(path.parent)

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            (self._path / name).unlink(missing_ok=True)


class Bucket:
    """A prefix in a bucket. Each request has a time limit."""

    def __init__(self, url: str) -> None:
        scheme, bucket, path, query, _ = urlsplit(url)
        extra, package = CLOUDS[scheme]
        if not importlib.util.find_spec(package):
            raise InputError(f"a mirror at {scheme}:// needs its extra: pip install '.[{extra}]'")
        self._root = bucket + path
        connect = _s3 if scheme == "s3" else _gcs
        self._files = connect(query == MACHINE_IDENTITY, use_listings_cache=False, skip_instance_cache=True)

    def names(self, folder: str) -> list[str]:
        own = f"{self._root}/{folder}".rstrip("/")
        with suppress(FileNotFoundError):
            paths = [path.rstrip("/") for path in self._call("ls", own, detail=False, timeout=ANSWER_SECONDS)]
            return [path.rpartition("/")[2] for path in paths if path != own]
        return []

    def read(self, name: str) -> bytes:
        return bytes(self._call("cat_file", f"{self._root}/{name}", timeout=TRANSFER_SECONDS))

    def create(self, name: str, data: bytes) -> None:
        path = f"{self._root}/{name}"
        try:
            self._call("pipe_file", path, data, mode="create", timeout=TRANSFER_SECONDS)
        except OSError as error:
            # s3fs reports a failed precondition as it does any invalid argument.
            if error.errno == errno.EINVAL and self._call("exists", path, timeout=ANSWER_SECONDS):
                raise FileExistsError(path) from None
            raise

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._call("rm_file", f"{self._root}/{name}", timeout=ANSWER_SECONDS)

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            return getattr(self._files, method)(*arguments, **options)
        except TimeoutError:
            raise TimeoutError(f"the store has not answered in {options['timeout']:g} s") from None
        except OSError:
            raise
        except Exception as error:  # each client has classes of its own
            raise OSError(str(error) or repr(error)) from error


def _s3(machine_identity: bool, **options: bool) -> Any:
    from aiobotocore.session import AioSession
    from botocore.exceptions import BotoCoreError
    from s3fs import S3FileSystem

    session = AioSession()
    try:
        if not machine_identity:  # without keys, botocore would ask the metadata service
            session.get_component("credential_provider").remove("iam-role")
    except BotoCoreError as error:
        raise InputError(f"AWS's settings cannot be read: {error}") from None
    return S3FileSystem(session=session, config_kwargs={"retries": {"total_max_attempts": 2}}, **options)


def _gcs(machine_identity: bool, **options: bool) -> Any:
    from gcsfs.core import GCSFileSystem
    from google.auth.exceptions import GoogleAuthError

    # Google's own search looks in these two places too, and then asks the metadata service.
    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG", "~/.config/gcloud")).expanduser()
    login = gcloud / "application_default_credentials.json"
    token = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or (str(login) if login.exists() else "anon")
    if token != "anon" and not Path(token).is_file():  # gcsfs would send the path as a token
        raise InputError("GOOGLE_APPLICATION_CREDENTIALS names no file")
    try:
        return GCSFileSystem(token="cloud" if machine_identity else token, **options)
    except (GoogleAuthError, ValueError, KeyError) as error:
        raise InputError(f"Google Cloud's login cannot be used: {error}") from None
