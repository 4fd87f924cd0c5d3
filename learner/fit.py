"""Passes over stored replay, with no actors. Each table is a sweep, and each job takes a pass over it in an epoch."""

from collections.abc import Mapping
from dataclasses import replace

from learner.context import TrainingContext
from learner.log import Means
from learner.prefetcher import WriteBack
from protocol.algorithm import Job
from protocol.messages import Sample, Sampled, ServerStatus, Status
from protocol.transport.client import ReplayClient, read_batch


def skip_to_next_pass(replay: ReplayClient, table: str) -> None:
    """The run that filled the table may have left a pass half done."""
    while not replay.channel.call(Sample(table, 2**20, fields=[])).body(Sampled).sweep_end:
        pass


def run_epoch(
    jobs: Mapping[str, Job], replay: ReplayClient, context: TrainingContext, epoch: int, epochs: int
) -> dict[str, float]:
    """Returns each metric's mean. Schedules span all the epochs."""
    metrics = Means()
    write_back = WriteBack(replay, context.device)
    for job in jobs.values():
        tables = replay.channel.call(Status(brief=True)).body(ServerStatus).tables
        if not all(tables[read.table].size for read in job.reads.values()):
            continue
        # The job's first read decides when its pass is over.
        leader, done = next(iter(job.reads)), 0
        while True:
            batches = {
                name: context.to_device(read_batch(replay.channel.call(replace(read, passive=False).request())))
                for name, read in job.reads.items()
            }
            context.progress = (epoch + min(1.0, done / batches[leader].table_size)) / epochs
            done += batches[leader].rows
            outcome = context.run(job, batches)
            for write in outcome.writes:
                write_back.add(write)
            write_back.send()
            metrics.add(outcome.metrics)
            if batches[leader].sweep_end:
                break
        write_back.flush()
        replay.flush()
    return metrics.take()
