"""`train --dataset`: checks a data set against a new run, and writes it into that run's replay."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from minari import MinariDataset

from actors.chunker import chunker_for, divided
from actors.environments.builtin import outside
from actors.environments.builtin.declared_spaces import declaration
from actors.environments.feedback import REWARD
from actors.environments.spaces.arrays import MASK_KEY
from actors.environments.spaces.comparison import difference
from actors.environments.spaces.records import from_record, leaves, name_of, parts_of
from actors.environments.trial import adapters
from learner.members.datasets import DATASET, HELD_OUT
from protocol.errors import InputError
from protocol.formats.run_folder import RunFolder
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.choices import FEEDBACK
from protocol.interfaces.experiment import Experiment
from protocol.settings import Section
from protocol.tables import MAX_CAPACITY, Chunks, Field
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient
from protocol.transport.link import DirectLink
from protocol.transport.packing import Array
from repertory._datasets.layout import own_key, stored_name, stored_space, undeclared_parts
from repertory._datasets.padding import Padding
from repertory._datasets.rows import EpisodeRows
from repertory._datasets.storage import open_dataset, reading
from repertory._launch.defaults import with_values
from repertory._launch.stored_replay import new_replay

HELD_OUT_ONE_IN = 20  # episodes, or where there are fewer than this, steps at the end of each
IS_HELD_OUT = "held out"  # a column that passes through the chunker


def without_environment(dataset_id: str) -> dict[str, Any]:
    """The settings of a run that has only a data set: an environment that declares its spaces."""
    dataset = open_dataset(dataset_id)
    with reading(dataset_id):
        kwargs = {
            "observation": declaration(dataset.observation_space, own_key),
            "actions": declaration(dataset.action_space, own_key),
        }
        if MASK_KEY in (dataset[0].infos or {}):
            kwargs["masked"] = True
    return {"env.id": outside.ID, "env.kwargs": kwargs}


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
    returns: list[float] = []
    tables: Counter[str] = Counter()
    for table, chunks in _by_table(algorithm, returns):
        tables[table] += chunks.items
    size = f"{len(returns):,} episodes, {dataset.total_steps:,} steps"
    lines = [f"Data set {run.replay.dataset}: {size}, mean return {np.mean(returns):g}"]
    recorded_in, task = dataset.env_spec and dataset.env_spec.id, algorithm.task
    if recorded_in and not task.outside and recorded_in != task.name.rpartition(":")[2]:
        lines.append(f"Warning: it was recorded in {recorded_in}, and this run plays {task.name}")
    items = min((count for table, count in tables.items() if table.endswith(DATASET)), default=0)
    if not items:
        raise InputError(f"data set {run.replay.dataset} is shorter than one sequence of {algorithm.cut.length} steps")

    needed: dict[str, tuple[Any, str]] = {}  # each setting's new value, and the reason
    if run.offline and task.outside:
        lines.append("This run has no environment, so it has no score. `repertory eval RUN --env ENV` gives one")
        if run.evaluation.episodes:
            needed["evaluation.episodes"] = (0, "without --env there is nothing to evaluate in")
    elif run.offline and not algorithm.imitates:
        lines.append(f"This run has no actors, so {task.name} only scores it. With --actors 1 it also learns from play")
    if run.offline:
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
    suited = with_values(run, values)
    suited.check()
    if not run.offline:
        suited.check_gate(items)
    return values | {"replay.dataset_tables": dict(tables)}, lines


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


def dataset_chunks(algorithm: Algorithm[Section], returns: list[float]) -> Iterator[Chunks]:
    """The data set, cut as an actor with one environment would cut it. Recurrent states are zeros.

    Each episode's return is appended to `returns`.
    """
    chunker, dataset = chunker_for(algorithm.cut), _open_matching(algorithm)
    constant = {name: np.zeros((1, *field.shape), field.dtype) for name, field in _policy_state(algorithm).items()}
    constant |= {f"info/{key}": np.full(1, np.nan, np.float32) for key in algorithm.info_keys}
    for number, rows in enumerate(_episodes(algorithm, dataset)):
        returns.append(float(rows["reward"].sum()))
        if algorithm.validates and algorithm.task.outside:
            rows[IS_HELD_OUT] = _held_out(number, dataset.total_episodes, len(rows["last"]) - 1)
        for index in range(len(rows["last"])):
            chunker.append({name: column[index : index + 1] for name, column in rows.items()} | constant)
            while chunker.full:
                if chunks := chunker.take():
                    yield chunks
    if chunks := chunker.drain():
        yield chunks


def _held_out(episode: int, episodes: int, steps: int) -> Array:
    """[steps + 1]: the rows of an episode that are never trained on. Neighbouring steps are too alike to divide."""
    if episodes >= HELD_OUT_ONE_IN:
        return np.full(steps + 1, episode % HELD_OUT_ONE_IN == HELD_OUT_ONE_IN // 2)
    return np.asarray(np.arange(steps + 1) >= max(1, steps - math.ceil(steps / HELD_OUT_ONE_IN)))


def _by_table(algorithm: Algorithm[Section], returns: list[float]) -> Iterator[tuple[str, Chunks]]:
    """The messages that put the data set into replay, each with its table."""
    for played in dataset_chunks(algorithm, returns):
        parts = {DATASET: played}
        if (is_held_out := played.rows.pop(IS_HELD_OUT, None)) is not None:
            parts = {DATASET: _with_items(played, ~is_held_out), HELD_OUT: _with_items(played, is_held_out)}
        for suffix, part in parts.items():
            if not part.items:
                continue
            for message in divided(part, MAX_CAPACITY):
                assert message.lengths is not None
                message.per_chunk["weights_version"] = np.zeros(len(message.lengths), np.int64)
                yield from ((table + suffix, chunks) for table, chunks in algorithm.record(message).items())


def _with_items(chunks: Chunks, chosen: Array) -> Chunks:
    """The chunks in which one of the `chosen` rows is an item. Their other rows become context."""
    assert chunks.lengths is not None and chunks.item is not None
    item = chunks.item & chosen
    has_items = np.logical_or.reduceat(item, chunks.lengths.cumsum() - chunks.lengths)
    kept = has_items.repeat(chunks.lengths)
    return Chunks({name: column[kept] for name, column in chunks.rows.items()}, chunks.lengths[has_items], item[kept])


def fill_replay(experiment: Experiment, folder: RunFolder, env_steps: int) -> None:
    """Create the run's replay, holding its data set. It appears whole or not at all, so no launch adds it twice."""
    algorithm, listed = experiment.algorithm(), experiment.run.replay.dataset_tables
    with new_replay(experiment, folder, env_steps) as server:
        replay = ReplayClient(Channel(DirectLink(server.handle)))
        counts: Counter[str] = Counter()
        for table, chunks in _by_table(algorithm, []):
            # A config that lists no such table keeps its data set among the actors' steps.
            table = table if listed else table.removesuffix(DATASET).removesuffix(HELD_OUT)
            counts[table] += chunks.items
            replay.add(table, chunks, steps=0)
            replay.flush()
        if listed and counts != listed:
            raise InputError(f"data set {experiment.run.replay.dataset} has changed since this run began")
    for table, count in counts.items():
        folder.log(f"Filled replay's table {table} with {count:,} items of {experiment.run.replay.dataset}")
