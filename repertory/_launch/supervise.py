"""Entry point of the supervisor process that `Launch.spawn` starts."""

import sys
from pathlib import Path

import msgspec

from actors.environments.given import unpack_given
from deploy.placement import Placement
from protocol.errors import redact_tracebacks
from protocol.formats.files import keep_from_children
from protocol.formats.run_folder import RunFolder
from repertory._launch.build import stored_experiment
from repertory._launch.process import Launch
from repertory._launch.stored_run import open_run
from repertory._launch.trust import trusting
from repertory._views.console import print_anything


def main(arguments: str) -> None:
    """`arguments` is the JSON list that `Launch.spawn` encodes."""
    path, lock, origin, log_start, placement, import_path = msgspec.json.decode(arguments)
    print_anything()
    keep_from_children(lock)
    sys.path += [entry for entry in import_path if entry not in sys.path]
    folder = RunFolder(Path(path))
    try:
        unpack_given(sys.stdin.buffer.read())
        with trusting(True):  # the process that launched it has checked, and written the config
            experiment = stored_experiment(folder, open_run(folder.path).settings(), try_environments=True)
    except Exception as error:  # it worked in the launching script, so it needs something that exists only there
        reason = (
            f"{error}. The run has a process of its own: pass your environment's class or function as `env`, "
            "or put it in a module and name it as module:Id"
        )
        folder.write_status(msgspec.structs.replace(folder.saved_status(), state="failed", reason=reason))
        raise
    Launch(experiment, folder, lock, origin, log_start).supervise(Placement(**placement))


if __name__ == "__main__":
    redact_tracebacks()
    main(sys.argv[1])
