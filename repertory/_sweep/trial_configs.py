"""The files in a sweep's configs/. Each is written once, so that all seeds of a trial get the same settings."""

import zlib
from collections.abc import Iterable

from protocol.errors import InputError
from protocol.formats.files import write_atomically
from protocol.formats.run_folder import config_text
from repertory._sweep.folder import SweepFile, SweepFolder
from repertory._sweep.plan import Plan
from repertory._sweep.secrets import masked_config


def write_configs(plan: Plan, folder: SweepFolder, stored: SweepFile, numbers: Iterable[int]) -> None:
    """Write the missing configs of these trials, and then sweep.toml. Refuses a config that was edited."""
    for number in numbers:
        trial = stored.trials[number]
        path = folder.config(number)
        if path.exists():
            if trial.checksum not in (None, zlib.crc32(path.read_bytes())):
                raise InputError(f"{path} was edited, and a trial's settings cannot change. Delete it to carry on")
            continue
        try:
            text = config_text(plan.trial_settings(trial.values)).encode()
        except InputError as error:  # values from two ranges may contradict each other
            trial.error = str(error)
            continue
        text = masked_config(text)
        trial.checksum = zlib.crc32(text)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, text)
    folder.write(stored)
