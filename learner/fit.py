"""The batches of `repertory fit`: epochs over stored replay, with no actors.

Every table is opened as a sweep, which gives each item once in a pass. In an epoch, each job makes one pass.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from learner.context import Trainer, TrainingContext
from protocol.algorithm import Job
from protocol.messages import Sample, Sampled, ServerStatus, Status
from protocol.tables import Batch
from protocol.transport.client import ReplayClient, read_batch


def skip_to_next_pass(replay: ReplayClient, table: str) -> None:
    """Discard the rest of a sweep's current pass, which the run that filled the table may have left half done."""
    while not replay.channel.call(Sample(table, 2**20, fields=[])).body(Sampled).sweep_end:
        pass


def run_epoch(
    trainer: Trainer, replay: ReplayClient, epoch: int, epochs: int, should_stop: Callable[[], object] = lambda: False
) -> dict[str, float]:
    """Train each job for one pass, unless a table of its is empty. Returns the mean of each metric.

    `epoch` counts from 0, and schedules span all `epochs`. It ends early once `should_stop` returns a true value.
    """
    for name, job in trainer.jobs.items():
        tables = replay.channel.call(Status(brief=True)).body(ServerStatus).tables
        if not all(tables[read.table].size for read in job.reads.values()):
            continue
        for batches, fraction_done in _one_pass(job, replay, trainer.context):
            if should_stop():
                break
            trainer.context.progress = (epoch + fraction_done) / epochs
            trainer.update(name, batches)
            trainer.write_back.send()
        # The next job may read what this one wrote.
        trainer.write_back.flush()
        replay.flush()
    return trainer.metrics.take()


def _one_pass(
    job: Job, replay: ReplayClient, context: TrainingContext
) -> Iterator[tuple[dict[str, Batch[Tensor]], float]]:
    """Yield each update's batches, and the fraction of the pass done so far. The pass is that of the first read."""
    first_read = next(iter(job.reads))
    rows_done = 0
    while True:
        batches = {}
        for name, read in job.reads.items():
            reply = replay.channel.call(replace(read, passive=False).request())
            batches[name] = context.to_device(read_batch(reply))
        first = batches[first_read]
        fraction_done = min(1.0, rows_done / first.table_size)
        rows_done += first.rows
        yield batches, fraction_done
        if first.sweep_end:
            return
