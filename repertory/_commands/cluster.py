"""The `repertory cluster` commands."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from deploy.cluster.commands import Cluster, Job
from deploy.cluster.node import run_node
from deploy.cluster.spec import ClusterSpec
from protocol.errors import InputError
from repertory._launch.config import config_path, convert, preset_names, read_config, read_toml
from repertory._mirror.stores import checked_url, extra_for

app = typer.Typer(help="Bring a cluster of ssh hosts up or down.", no_args_is_help=True, rich_markup_mode=None)
ClusterPath = Annotated[Path, Argument(metavar="CLUSTER.toml")]


def _open(path: Path) -> Cluster:
    """Read a cluster file. Its errors name the file."""
    path = path.expanduser()
    tree = read_toml(path)
    try:
        return Cluster(convert(tree, ClusterSpec), path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)


def _mirrored(job: Job | None, mirror: str) -> Job:
    """The job as one that starts or continues the mirror's run, in a folder that is the same on each head."""
    if job is None:
        raise InputError("--mirror needs a run to start: name a preset or a config file")
    url = checked_url(mirror)
    extra = extra_for(url)
    if not (extra or mirror.startswith(("/", "file:///"))):
        raise InputError(f"--mirror {mirror}: give the folder's absolute path, which must be the same on each host")
    name = re.sub(r"\W+", "-", url.partition("?")[0].rpartition("/")[2])
    out = job.out or f"runs/{name}-{hashlib.sha256(url.encode()).hexdigest()[:6]}"
    flags = [*job.flags, "--resume", "--mirror", url]
    return Job(job.config, job.text, out, flags, mirrored=True, extras=(extra,) if extra else ())


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def up(
    context: typer.Context,
    cluster: ClusterPath,
    config: Annotated[str | None, Argument(metavar="[PRESET|FILE.toml [train flags]]")] = None,
    out: Annotated[str | None, Option(metavar="RUN", help="The run's folder on the head.")] = None,
    mirror: Annotated[
        str | None,
        Option(metavar="URL", help="Mirror the run there. The same command then continues it, even on another head."),
    ] = None,
) -> None:
    """Install on each host and start Ray, where that is not done yet. With a config, also start a run."""
    job = None
    if config is not None:
        path = config_path(config)
        read_config(path)  # to report a broken file before the slow installation
        text = None if config in preset_names() else path.read_text("utf-8-sig")
        job = Job(config, text, out, context.args)
    if mirror is not None:
        job = _mirrored(job, mirror)
    _show(_open(cluster).up(job))


@app.command()
def status(cluster: ClusterPath) -> None:
    """Say which hosts are up, and which runs are live."""
    _show(_open(cluster).status())


@app.command()
def down(cluster: ClusterPath) -> None:
    """Stop the runs and the Ray that `up` started, and remove what it installed. Run folders stay."""
    _show(_open(cluster).down())


@app.command()
def node(
    head: Annotated[str, Argument(metavar="HEAD_IP:PORT")],
    join_as: Annotated[
        str | None, Option(metavar="IP", help="Join the head from this address. Without it, this host is the head.")
    ] = None,
    no_actors: Annotated[bool, Option("--no-actors", help="Keep actors off this host.")] = False,
    learners: Annotated[
        bool | None,
        Option("--learners/--no-learners", help="Put learners on this host, or none. By default its GPUs decide."),
    ] = None,
    patience: Annotated[
        float, Option(metavar="S", min=3, max=86_400, help="Seconds of silence before the head treats a host as lost.")
    ] = 60,
    trusted_network: Annotated[
        bool,
        Option("--trusted-network", help="Let this host's runs put learners on other hosts, with unprotected traffic."),
    ] = False,
) -> None:
    """Run one Ray node in the foreground until this process is ended, for example in a Slurm job."""
    run_node(head, join_as, not no_actors, learners, patience, trusted_network)
