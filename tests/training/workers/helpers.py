import time

import psutil

from training.config import RunConfig
from training.runs import RunWriter, create

LONG = 100_000


def config(how=None, **settings):
    """`how` picks the stand-in worker's way to misbehave."""
    return RunConfig(**{"steps": 4, "save_every": 2, "wandb_run_name": how, **settings})


def writer_at(path, **settings):
    return RunWriter(create(config(**settings), path).path)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def ended(run):
    until(lambda: not run.status.live)
    return run.status


def runs_on(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
