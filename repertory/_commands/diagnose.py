"""`repertory diagnose`. It only reads the run's files."""

import msgspec

from deploy.diagnosis import findings
from deploy.evidence import Evidence
from protocol.formats.metrics import decode_metrics
from protocol.formats.run_folder import Tail
from repertory._commands.options import Json, RunOrMirror
from repertory._mirror.view import HISTORY, viewing


def diagnose(run: RunOrMirror, as_json: Json = False) -> None:
    """Say why a run is not learning: each cause that its metrics show, with the evidence and a remedy."""
    evidence = Evidence()
    with viewing(run, HISTORY) as folder:
        evidence.add(decode_metrics(Tail(folder.metrics, 0).lines()))
        found = findings(evidence, folder.status())
    if as_json:
        print(msgspec.json.format(msgspec.json.encode({"findings": found})).decode())
    elif found:
        print("\n\n".join(f"{one.cause}.\n  Evidence: {one.evidence}.\n  Remedy: {one.remedy}." for one in found))
    elif not evidence.has_returns:
        print("No findings. Most need early and recent returns, and one agent and one task, with no search")
    elif evidence.lags(0.1):
        print(f"No findings, but the score has hardly risen: {evidence.scores}. docs/troubleshooting.md has more")
    else:
        print("No findings")
