"""The `gymdeck` command, with the stand-in for a pipeline."""

import sys

from gymdeck.cli import main
from tests.training.workers import stand_in
from training.workers import launch, worker

if __name__ == "__main__":
    launch.WORKER, worker._pipeline = stand_in.MODULE, stand_in.job
    sys.exit(main())
