"""`train --dataset`: checks a data set against a new run, and writes it into that run's replay."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from minari import MinariDataset

from actors.chunker import chunker_for, divided
from actors.environments.feedback import REWARD
from actors.environments.spaces.comparison import difference
from actors.environments.spaces.records import from_record, leaves, name_of, parts_of
from actors.environments.trial import adapters
from protocol.errors import InputError
from protocol.formats.run_folder import RunFolder
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.choices import FEEDBACK
from protocol.interfaces.experiment import Experiment
from protocol.settings import Section
from protocol.tables import Chunks, Field
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient
from protocol.transport.link import DirectLink
from protocol.transport.packing import Array
from repertory._datasets.layout import stored_name, stored_space, undeclared_parts
from repertory._datasets.padding import Padding
from repertory._datasets.rows import EpisodeRows
from repertory._datasets.storage import open_dataset, reading
from repertory._launch.defaults import with_values
from repertory._launch.stored_replay import new_replay


def check_dataset(experiment: Experiment, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Read all of `replay.dataset`, and refuse it unless the run can learn from it.

    Returns the settings that must change to suit it, and lines for the log. `given` has those that the user gave.
    """
    run = experiment.run
    if experiment.multitask:
        raise InputError("--dataset is for a run of one task")
    algorithm = experiment.algorithm()
    _policy_state(algorithm)
    dataset = _open_matching(algorithm)
    episodes = [(len(rows["last"]) - 1, float(rows["reward"].sum())) for rows in _episodes(algorithm, dataset)]
    steps = sum(length for length, _ in episodes)
    cut = algorithm.cut
    items = max(0, steps + len(episodes) - cut.after) // cut.length if cut.unroll else steps
    mean_return = np.mean([score for _, score in episodes])
    lines = [f"Data set {run.replay.dataset}: {len(episodes):,} episodes, {steps:,} steps, mean return {mean_return:g}"]
    if dataset.env_spec and dataset.env_spec.id != algorithm.task.name.rpartition(":")[2]:
        lines.append(f"Warning: it was recorded in {dataset.env_spec.id}, and this run plays {algorithm.task.name}")
    if not items:
        raise InputError(f"data set {run.replay.dataset} is shorter than one sequence of {cut.length} steps")

    needed: dict[str, tuple[Any, str]] = {}  # each setting's new value, and the reason
    if items > run.replay.capacity:
        needed["replay.capacity"] = (items, f"the data set has {items:,} items")
    if run.offline:
        if items < run.replay.min_size:
            needed["replay.min_size"] = (items, f"the data set has {items:,} items, and no actor adds more")
        if run.replay.samples_per_insert:
            needed["replay.samples_per_insert"] = (0, "the learner would wait for actors, and the run has none")
        if run.evaluation.every:
            needed["evaluation.every"] = (0, "a run without actors plays no steps")
        if run.stop.steps:
            needed["stop.steps"] = (0, "a run without actors plays no steps. Give stop.updates")
            if not (run.stop.updates or run.stop.minutes):
                ratio = run.replay.samples_per_insert or 1
                needed["stop.updates"] = (math.ceil(run.stop.steps * ratio / run.learner.batch_size), "")
    for key, (value, reason) in needed.items():
        if given.get(key):
            raise InputError(f"{key} = {given[key]:,} does not suit data set {run.replay.dataset}: {reason}")
        lines.append(f"For the data set, this run uses {key} = {value:,}")
    values = {key: value for key, (value, _) in needed.items()}
    with_values(run, values).check_gate(items)
    return values, lines


def _policy_state(algorithm: Algorithm[Section]) -> dict[str, Field]:
    """The recurrent state that the algorithm stores with each chunk. Refuses one that needs more of its own policy."""
    name, task = algorithm.run.algorithm["name"], algorithm.task
    if not task.spaces:
        raise InputError(f"--dataset is for Gymnasium environments, and {task.name} is not one")
    fields = {column: field for spec in algorithm.tables().values() for column, field in spec.fields.items()}
    own = {column: field for column, field in fields.items() if column not in (*task.row_fields(), "weights_version")}
    advice = "Use dqn or sac, or clone the data set with bc and start from that with --init-from"
    if any(spec.order == "queue" for spec in algorithm.tables().values()):
        raise InputError(f"{name} is on-policy, so it cannot learn from a data set. {advice}")
    if lacking := [column for column, field in own.items() if not field.per_chunk]:
        raise InputError(f"{name} learns from {', '.join(lacking)}, which a data set does not hold. {advice}")
    return own


def _open_matching(algorithm: Algorithm[Section]) -> MinariDataset:
    """Open the run's data set, and refuse it if its spaces are not the task's."""
    dataset_id, spaces = algorithm.run.replay.dataset, algorithm.task.spaces
    assert spaces
    dataset = open_dataset(dataset_id)
    observation, action = from_record(spaces.observation), from_record(spaces.action)
    observations = adapters(algorithm.run.env, spaces)[0]
    padding, undeclared = Padding(observation, observations), undeclared_parts(observations)
    ignored = [
        stored_name("observation", keys)
        for keys, _ in leaves(observation)
        if name_of("observation", keys) in undeclared
    ]
    # A set's rows are checked as they are read, as the data set may have another limit.
    ignored += [stored_name("observation", (*keys, *index)) for keys in padding.encoders for index in ((), (0,), (1,))]
    wanted = stored_space("observation", padding.space(observation), undeclared=undeclared)
    problem = difference("observation", dataset.observation_space, wanted, bounds=True, ignored=ignored)
    problem = problem or difference("action", dataset.action_space, stored_space("action", action), bounds=True)
    if problem:
        origin = f". It was recorded in {dataset.env_spec.id}" if dataset.env_spec else ""
        lacks_feedback = REWARD in parts_of(dataset.observation_space).keys() - parts_of(observation).keys()
        advice = f". Add {FEEDBACK} to env.wrappers" if lacks_feedback else ""
        raise InputError(
            f"data set {dataset_id} has other spaces than {algorithm.task.name}: {problem}{origin}{advice}"
        )
    return dataset


def _episodes(algorithm: Algorithm[Section], dataset: MinariDataset) -> Iterator[dict[str, Array]]:
    convert = EpisodeRows(algorithm.run.env, algorithm.task)
    with reading(algorithm.run.replay.dataset):
        for episode in dataset.iterate_episodes():
            try:
                if len(episode.rewards):
                    yield convert(episode)
            except InputError as error:
                raise InputError(f"episode {episode.id}: {error}") from None


def dataset_chunks(algorithm: Algorithm[Section]) -> Iterator[Chunks]:
    """The data set, cut as an actor with one environment would cut it. Recurrent states are zeros."""
    chunker = chunker_for(algorithm.cut)
    constant = {name: np.zeros((1, *field.shape), field.dtype) for name, field in _policy_state(algorithm).items()}
    constant |= {f"info/{key}": np.full(1, np.nan, np.float32) for key in algorithm.info_keys}
    for rows in _episodes(algorithm, _open_matching(algorithm)):
        for index in range(len(rows["last"])):
            chunker.append({name: column[index : index + 1] for name, column in rows.items()} | constant)
            while chunker.full:
                if chunks := chunker.take():
                    yield chunks
    if chunks := chunker.drain():
        yield chunks


def fill_replay(experiment: Experiment, folder: RunFolder, env_steps: int) -> None:
    """Create the run's replay, holding its data set. It appears whole or not at all, so no launch adds it twice."""
    algorithm = experiment.algorithm()
    with new_replay(experiment, folder, env_steps) as server:
        replay = ReplayClient(Channel(DirectLink(server.handle)))
        for played in dataset_chunks(algorithm):
            for part in divided(played, experiment.run.replay.capacity):
                assert part.lengths is not None
                part.per_chunk["weights_version"] = np.zeros(len(part.lengths), np.int64)
                for name, chunks in algorithm.record(part).items():
                    replay.add(name, chunks, steps=0)
            replay.flush()
        tables = server.tables()
    for name, table in tables.items():
        folder.log(f"Filled replay's table {name} with {table.inserted:,} items of {experiment.run.replay.dataset}")
        if table.size < table.inserted:
            folder.log(f"Warning: only the last {table.size:,} of them fit. Raise replay.max_bytes")
