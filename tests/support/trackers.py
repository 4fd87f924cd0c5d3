"""Trackers of a user's own: one that works, and some that do not."""

import ctypes
import json
import os
from pathlib import Path


class ToFile:
    def __init__(self, run, settings, name="tracked.jsonl"):
        self.file = (run / name).open("a")
        self.log({"seed": settings["seed"]})

    def log(self, row):
        print(json.dumps(row), file=self.file)

    def close(self, status):
        self.log({"state": status["state"]})
        self.file.close()


class FailsOnLearnerRows(ToFile):
    def log(self, row):
        if row.get("kind") == "learner":
            raise ConnectionError("the service is down")
        super().log(row)


class Dies(ToFile):
    def __init__(self, run, settings):
        os._exit(3)


class Stalls(ToFile):
    def __init__(self, run, settings):
        Path(run, "stalled.pid").write_text(str(os.getpid()))
        ctypes.PyDLL(None).sleep(1000)  # which, unlike time.sleep, lets no other thread run
