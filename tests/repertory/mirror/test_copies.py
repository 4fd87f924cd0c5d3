"""A mirror is always one whole copy, by one head, whatever becomes of that head."""

import itertools
import json
import select
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import wait_for

from protocol.formats.files import write_atomically
from protocol.formats.mirror import FORMAT, MirrorRecord
from protocol.formats.run_folder import RunFolder
from repertory import InputError
from repertory._mirror import stores
from repertory._mirror.mirror import Mirror
from repertory._mirror.writer import KEPT_COPIES, LOG_PART_BYTES, TakenOverError, Writer

SAVED = ("checkpoints/latest", "checkpoints/best", "status.json")
# Copies without a pause, so that a kill finds it in mid-copy. Every file of a copy has the same number in it.
BUSY_HEAD = f"""
import itertools, pathlib, sys
from protocol.formats.files import write_atomically
from protocol.formats.run_folder import RunFolder
from repertory._mirror.mirror import Mirror
from repertory._mirror.writer import Writer
folder = RunFolder(pathlib.Path(sys.argv[1]))
record = folder.mirror_record()
writer = Writer(folder, Mirror(record.url), record)
for number in itertools.count(record.number):
    for name in {SAVED}:
        write_atomically(folder.path / name, f"{{number}} {{name}} ".encode() * 20_000, durable=False)
    writer.copy()
"""


def head(path, url, after=None):
    """A folder and its writer, which may continue the copy `after`."""
    folder = RunFolder(path)
    folder.checkpoints.mkdir(parents=True)
    folder.config.write_text("seed = 1\n")
    heads = [*([after.head] if after else []), path.name.encode().hex().zfill(16)]
    record = MirrorRecord(FORMAT, url, "run", heads=heads, number=after.number if after else 0)
    return folder, Writer(folder, Mirror(url), record)


def save(folder, number):
    for name in SAVED:
        write_atomically(folder.path / name, f"{number} {name} ".encode(), durable=False)


def fetched_number(url, path):
    """The number in the mirror's files, which must agree."""
    path.mkdir(exist_ok=True)
    Mirror(url).fetch(path)
    (number,) = {word for name in SAVED for word in (path / name).read_text().split()[::2]}
    return int(number)


def before_each_change(monkeypatch, action):
    """Call `action` before any object is created or removed."""
    for kind, method in itertools.product((stores.Folder, stores.Bucket), ("create", "remove")):
        real = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *arguments, real=real: (action(), real(*arguments))[1])


def test_the_mirror_is_whole_before_each_step_of_a_copy_and_stays_small(tmp_path, monkeypatch):
    url = str(tmp_path / "mirror")
    folder, writer = head(tmp_path / "a", url)
    save(folder, 0)
    writer.copy()
    seen = []
    for number in range(1, KEPT_COPIES + 3):
        if number == KEPT_COPIES + 1:
            before_each_change(monkeypatch, lambda: seen.append(fetched_number(url, tmp_path / f"seen-{len(seen)}")))
        save(folder, number)
        writer.copy()
    # Three parts and the manifest are sent, and then the old manifests and the old parts are removed.
    assert [number - KEPT_COPIES for number in seen] == [0] * 4 + [1] * 6 + [2] * 2
    store = stores.open_store(url)
    assert (len(store.names("manifests")), len(store.names("objects"))) == (KEPT_COPIES, 3 * KEPT_COPIES + 1)


@pytest.mark.slow
def test_heads_killed_in_mid_copy_leave_a_whole_run_in_s3_and_their_parts_are_cleared_away(bucket, tmp_path):
    folder, writer = head(tmp_path / "a", bucket)
    save(folder, 0)
    writer.copy()
    mirror = Mirror(bucket)
    numbers = []
    for pause in (0.0, 0.03, 0.07):
        enough = mirror.numbers()[-1] + 2
        with subprocess.Popen([sys.executable, "-c", BUSY_HEAD, folder.path]) as process:
            try:
                wait_for(lambda enough=enough: mirror.numbers()[-1] >= enough)
                time.sleep(pause)
            finally:
                process.kill()
        numbers.append(fetched_number(bucket, tmp_path / f"after-{pause}"))
    assert numbers == sorted(set(numbers))
    folder, writer = head(tmp_path / "b", bucket, after=mirror.newest())
    save(folder, 0)
    for _ in range(KEPT_COPIES):
        writer.copy()
    assert len(stores.open_store(bucket).names("objects")) == 4


def test_only_the_end_of_a_growing_log_is_sent_again(tmp_path, monkeypatch):
    folder, writer = head(tmp_path / "a", str(tmp_path / "mirror"))
    folder.metrics.write_bytes(b"a" * LOG_PART_BYTES + b"b")
    save(folder, 0)
    writer.copy()
    sent = []
    real = Mirror.send
    monkeypatch.setattr(Mirror, "send", lambda self, data, *rest: (sent.append(data), real(self, data, *rest))[1])
    with folder.metrics.open("ab") as file:
        file.write(b"c")
    writer.copy()
    assert sent == [b"bc"]


def test_of_heads_that_claim_at_once_one_wins(url, tmp_path):
    Mirror(url).check_usable()
    writers = [head(tmp_path / str(number), url)[1] for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        claims = [pool.submit(writer.claim) for writer in writers]
    assert sorted(type(claim.exception()).__name__ for claim in claims) == ["NoneType", *["TakenOverError"] * 3]


@pytest.mark.parametrize("copies", [1, KEPT_COPIES + 2], ids=["its number is taken", "its number is free again"])
def test_a_head_that_wakes_in_mid_copy_after_a_takeover_changes_nothing(url, tmp_path, monkeypatch, copies):
    old_folder, old = head(tmp_path / "a", url)
    save(old_folder, 1)
    old.copy()
    new_folder, new = head(tmp_path / "b", url, after=Mirror(url).newest())

    def take_over():
        patch.undo()
        new.claim()
        for number in range(copies):
            save(new_folder, 100 + number)
            new.copy()

    save(old_folder, 2)
    with monkeypatch.context() as patch, pytest.raises(TakenOverError):
        before_each_change(patch, take_over)
        old.copy()
    assert fetched_number(url, tmp_path / "seen") == 99 + copies
    new.copy()


def test_a_commit_whose_answer_was_lost_is_not_taken_for_another_heads(tmp_path, monkeypatch):
    url = str(tmp_path / "mirror")
    folder, writer = head(tmp_path / "a", url)
    real = Mirror.commit

    def unanswered(self, manifest):
        real(self, manifest)
        raise TimeoutError

    save(folder, 1)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(Mirror, "commit", unanswered)
        writer.copy()
    save(folder, 2)
    writer.copy()
    assert fetched_number(url, tmp_path / "seen") == 2


@pytest.mark.parametrize(
    ("name", "stored_as", "message"),
    [
        ("../escaped", None, "no file of a run"),
        ("checkpoints/../../escaped", None, "no file of a run"),
        ("{tmp_path}/escaped", None, "no file of a run"),
        ("keys.json", None, "no file of a run"),
        ("mirror.json", None, "no file of a run"),
        ("numpy.py", None, "no file of a run"),
        ("learner.log", "../../a/config.toml", "outside the mirror"),
        ("learner.log", "1-1-0000000000000000", "a part of learner.log is missing"),
        ("learner.log", "another", "checksum of learner.log"),
    ],
)
def test_a_manifest_reaches_no_other_file_and_damage_is_named(tmp_path, name, stored_as, message):
    url = str(tmp_path / "mirror")
    folder, writer = head(tmp_path / "a", url)
    save(folder, 1)
    writer.copy()
    (path,) = Path(url).glob("manifests/*")
    manifest = json.loads(path.read_text())
    files = manifest["files"]
    own, *rest = files["config.toml"][0]
    stored_as = files["status.json"][0][0] if stored_as == "another" else stored_as
    files[name.format(tmp_path=tmp_path)] = [[stored_as or own, *rest]]
    path.write_text(json.dumps(manifest))
    (tmp_path / "seen").mkdir()
    with pytest.raises(InputError, match=message):
        Mirror(url).fetch(tmp_path / "seen")
    assert not (tmp_path / "escaped").exists() and not (tmp_path / "seen/config.toml").exists()


def test_a_link_in_the_run_folder_is_not_followed(tmp_path):
    folder, writer = head(tmp_path / "a", str(tmp_path / "mirror"))
    (tmp_path / "private").write_text("mine")
    folder.checkpoint(5).symlink_to(tmp_path / "private")
    writer.copy()
    assert list(Mirror(tmp_path / "mirror").newest().files) == ["config.toml"]


@pytest.mark.parametrize("url", ["", "http://127.0.0.1/a", "s3://", "s3://key:se/cret@runs/a", "s3://runs/a?x=cret"])
def test_what_cannot_be_a_mirror_is_refused_without_repeating_a_login(url):
    with pytest.raises(InputError, match="a mirror") as error:
        stores.checked_url(url)
    assert "cret" not in str(error.value)


@pytest.mark.slow
def test_a_client_without_keys_asks_a_metadata_service_only_if_the_url_says_so(bucket, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as service:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{service.getsockname()[1]}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
            monkeypatch.delenv(name)
        for url, asks in ((bucket, False), (f"{bucket}?identity=machine", True)):
            with pytest.raises(OSError, match="Unable to locate credentials"):
                Mirror(url).newest()
            assert bool(select.select([service], [], [], 0)[0]) == asks
