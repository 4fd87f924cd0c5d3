"""Runs a prepared launch's supervisor, in this process or in a child."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from actors.environments.ids import pack_given, unpack_given
from deploy.placement import Placement
from deploy.supervisor import Supervisor
from protocol.errors import redact_tracebacks
from protocol.formats.files import keep_from_children
from protocol.formats.run_folder import RunFolder
from protocol.interfaces.experiment import Experiment
from protocol.process.kept import close_kept, keeping_open
from repertory._launch.build import stored_experiment
from repertory._launch.stored_run import open_run
from repertory._launch.trackers.processes import tracking
from repertory._launch.trust import trusting
from repertory._mirror.background import Mirroring
from repertory._views.console import RunConsole, print_anything
from repertory._views.history import write_scores


@dataclass(frozen=True)
class Launch:
    """A run whose settings have been checked and written, and whose folder this process has locked."""

    experiment: Experiment
    folder: RunFolder
    lock: int  # file descriptor that holds the folder's lock
    origin: float  # `time.monotonic()` from which the run's elapsed time is counted
    log_start: int  # byte offset of this launch's first line in learner.log
    mirrored: bool = False

    def supervise(
        self,
        placement: Placement,
        should_stop: Callable[[], bool] = lambda: False,
        supervisor: Callable[..., Supervisor] = Supervisor,
    ) -> None:
        """Run the supervisor in this process until the run ends, then release the lock."""
        if not placement.serial:
            close_kept()  # the roles have processes of their own
        mirroring = Mirroring(self.folder) if self.mirrored else None

        def why_stop() -> str:
            if mirroring and mirroring.taken_over():
                return "another head has its mirror"
            return "on_evaluation" if should_stop() else ""

        # Outermost, so that no tracker keeps the run locked.
        with tracking(self.experiment.run, self.folder), ExitStack() as stack:
            stack.callback(os.close, self.lock)
            if mirroring:
                stack.callback(mirroring.close)
            with RunConsole(self.folder, self.log_start) as console:
                supervisor(self.experiment, self.folder, self.origin, placement, console.show, why_stop).run()
            write_scores(self.folder)

    def spawn(self, placement: Placement, detach: bool) -> "subprocess.Popen[bytes]":
        """Run the supervisor in a child process, which inherits the lock, and reads given environments from a pipe."""
        close_kept()
        given = pack_given()
        import_path = [str(Path(entry).absolute()) for entry in sys.path]
        arguments = [
            str(self.folder.path),
            self.lock,
            self.origin,
            self.log_start,
            self.mirrored,
            placement,
            import_path,
        ]
        self.folder.logs.mkdir(exist_ok=True)
        with (self.folder.logs / "supervisor.log").open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, msgspec.json.encode(arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL if detach else None,
                stderr=log,
                pass_fds=[self.lock],
                start_new_session=detach,
            )
        os.close(self.lock)
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:  # a child that has died is reported as a failed run
            process.stdin.write(given)
        return process


def main(arguments: str) -> None:
    """Entry point of the child. `arguments` is the JSON list that `Launch.spawn` encodes."""
    path, lock, origin, log_start, mirrored, placement, import_path = msgspec.json.decode(arguments)
    print_anything()
    keep_from_children(lock)
    sys.path += [entry for entry in import_path if entry not in sys.path]
    folder = RunFolder(Path(path))
    try:
        unpack_given(sys.stdin.buffer.read())
        with trusting(True):  # the process that launched it has checked, and written the config
            settings = open_run(folder.path).settings()
            # A rig is not moved at random a second time.
            experiment = stored_experiment(folder, settings, try_environments=not settings.env.instances)
    except Exception as error:  # it worked in the launching script, so it needs something that exists only there
        reason = (
            f"{error}. The run has a process of its own: pass your environment's class or function as `env`, "
            "or put it in a module and name it as module:Id"
        )
        folder.write_status(msgspec.structs.replace(folder.saved_status(), state="failed", reason=reason))
        raise
    Launch(experiment, folder, lock, origin, log_start, mirrored).supervise(Placement(**placement))


if __name__ == "__main__":
    redact_tracebacks()
    with keeping_open():
        main(sys.argv[1])
