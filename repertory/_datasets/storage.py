"""Finds and opens data sets in Minari's local folder. Nothing is downloaded, and no code that one names is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import minari
from minari.dataset.minari_dataset import parse_dataset_id
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path

from protocol.errors import InputError

MAX_ID_LENGTH = 200


def dataset_path(dataset_id: str) -> Path:
    """The folder that has, or would have, this data set."""
    form = "A data set's id is NAME-vN or NAMESPACE/NAME-vN, such as cartpole/expert-v0"
    form += ". A namespace needs at least two characters"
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
