"""Refuses a message of a run that would pass the protocol's size limit, and a batch that would lack a part."""

import math
from collections.abc import Mapping

import numpy as np

from protocol.errors import InputError
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.experiment import Experiment
from protocol.interfaces.job import Read
from protocol.interfaces.policy import Explore
from protocol.settings import Section
from protocol.shards import divisible
from protocol.tables import TableSpec, Window
from protocol.transport import wire

INDEX_BYTES = 8  # the server counts at least this for each value that it reads
ITEM_BYTES = 16  # a sampled item's id and probability
HEADER_ROOM = 2**16  # bytes allowed for a message's header


def check_message_sizes(experiment: Experiment) -> list[str]:
    """Refuse a batch or a chunk too large for one message. Returns warnings for the log."""
    networks = experiment.networks()
    tables = experiment.tables()
    run = experiment.run
    jobs = experiment.jobs(networks)
    experiment.lag_bound_job(jobs)  # refuses a `max_lag` that could not be kept
    for job in jobs.values():
        for read in job.reads.values():
            _check_parts(read, experiment)
            # Learners share one draw of items, but each reads its own sequences.
            count = math.ceil(read.count / run.learner.count) if read.sequences else read.count
            _check_size(
                count * _item_bytes(read, tables), "a batch", f"Lower learner.batch_size ({run.learner.batch_size:,})"
            )
    notices = []
    if run.replay.shards > 1 and not divisible(tables, experiment.max_lags()):
        notices.append("Warning: replay.shards has no effect, as sweeps and queues with a max_lag stay on one shard")
    for algorithm in experiment.algorithms.values():
        explore = Explore(np.random.default_rng(0), np.zeros(run.actors.environments))
        if reanalysis := algorithm.reanalysis(networks, explore):
            size = reanalysis.read.count * _item_bytes(reanalysis.read, tables)
            _check_size(size, "a batch to reanalyse", "Lower actors.environments or env.history, or do not reanalyse")
        notices += _check_chunk(algorithm)
    return notices


def _check_parts(read: Read, experiment: Experiment) -> None:
    """Refuse a read of the observation that leaves out a part, as the agent would learn without seeing it."""
    unread = sorted({name for task in experiment.tasks for name in task.parts} - read.windows.keys())
    if "observation" in read.windows and unread:
        raise InputError(
            f"the observation has several parts, and the algorithm does not read {', '.join(unread)}. Use "
            "`task.observation_windows` and `network_input`, or add FlattenObservation to env.wrappers"
        )


def _check_chunk(algorithm: Algorithm[Section]) -> list[str]:
    """Refuse a chunk too large for one message, since actors never split one. Returns warnings for the log."""
    cut = algorithm.cut
    row = max(
        sum(field.nbytes for field in spec.fields.values() if not field.per_chunk) + INDEX_BYTES
        for spec in algorithm.tables().values()
    )
    size = row * (cut.before + cut.length + cut.after)
    if not cut.whole:
        setting = "algorithm.unroll_length" if "unroll_length" in algorithm.run.algorithm else "algorithm.chunk_length"
        _check_size(size, f"one chunk of {algorithm.task.name}", f"Lower {setting} ({cut.length:,})")
    elif size > wire.MAX_MESSAGE_BYTES:  # only a warning, as episodes may never reach the length that is allowed
        steps = wire.MAX_MESSAGE_BYTES // row - 1
        return [f"Warning: an episode of {algorithm.task.name} above {steps:,} steps fits no message, and ends the run"]
    return []


def _item_bytes(read: Read, tables: Mapping[str, TableSpec]) -> int:
    """Bytes that one item adds to a sampled batch, with its frames uncompressed."""
    fields = tables[read.table].fields if read.table in tables else {}
    windows = dict.fromkeys(fields if read.fields is None else read.fields, Window()) | read.windows
    values = {
        name: len(window.offsets or (0,)) * (window.history or 1) for name, window in windows.items() if name in fields
    }
    return ITEM_BYTES + sum(count * max(fields[name].nbytes, INDEX_BYTES) for name, count in values.items())


def _check_size(size: int, what: str, cure: str) -> None:
    if size + HEADER_ROOM > wire.MAX_MESSAGE_BYTES:
        raise InputError(
            f"{what} would take {size:,} bytes, and one message holds at most {wire.MAX_MESSAGE_BYTES:,}. {cure}"
        )
