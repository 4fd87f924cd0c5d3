"""Opens and creates data sets in Minari's local folder. Nothing is downloaded, and no code that one names is run."""

import json
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import minari
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path

from protocol.errors import InputError

MAX_ID_LENGTH = 200


def dataset_path(dataset_id: str) -> Path:
    """The folder that has, or would have, this data set."""
    form = "A data set's id is NAME-vN or NAMESPACE/NAME-vN, such as cartpole/expert-v0"
    if len(dataset_id) > MAX_ID_LENGTH:
        raise InputError(f"the data set's id is longer than {MAX_ID_LENGTH} characters. {form}")
    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):  # the second is for an id without a version
        raise InputError(f"{dataset_id!r} is no id of a data set. {form}") from None
    return Path(get_dataset_path(dataset_id))


@contextmanager
def reading(dataset_id: str) -> Iterator[None]:
    """Turn what Minari and HDF5 raise for a damaged data set into an InputError that names it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"data set {dataset_id}: {error}") from None
    except (OSError, ValueError, LookupError, TypeError, AssertionError, NotImplementedError, ImportError) as error:
        raise InputError(f"data set {dataset_id} cannot be read: {type(error).__name__}: {error}") from None


def open_dataset(dataset_id: str) -> minari.MinariDataset:
    path = dataset_path(dataset_id) / "data"
    if not path.is_dir():
        raise InputError(
            f"there is no data set {dataset_id} in {get_dataset_path()}. Record it with `repertory dataset record`, "
            "fetch it with `minari download`, or set MINARI_DATASETS_PATH"
        )
    with reading(dataset_id):
        # Without these, Minari would import and start the environment that the data set names.
        if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(path).keys():
            raise InputError("its metadata.json does not give its spaces")
        dataset = minari.MinariDataset(path)
        if not dataset.total_steps:
            raise InputError("it has no steps")
    return dataset


def create_dataset(
    dataset_id: str, episodes: Iterable[EpisodeBuffer], env: gymnasium.Env[Any, Any], algorithm: str, description: str
) -> Path:
    """Store episodes of `env` one by one, as they are played. A data set that is left unfinished is removed."""
    path = dataset_path(dataset_id)
    if path.exists():
        raise InputError(f"data set {dataset_id} exists, in {path}. Choose another name or version")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is (set to )?None", module="minari")  # optional, such as `author`
            minari.create_dataset_from_buffers(
                dataset_id,
                episodes,
                env if _has_plain_spec(env) else None,
                observation_space=env.observation_space,
                action_space=env.action_space,
                algorithm_name=algorithm,
                description=description,
                jpeg_encoding=False,
            )
    except BaseException as error:
        shutil.rmtree(path, ignore_errors=True)
        if isinstance(error, NotImplementedError) and "serialization" in str(error):
            raise InputError(f"Minari cannot store this environment's spaces: {error}") from None
        raise
    return path


def _has_plain_spec(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether JSON can say how to build `env` again."""
    try:
        return env.spec is not None and bool(json.loads(env.spec.to_json()))
    except (TypeError, ValueError):
        return False
