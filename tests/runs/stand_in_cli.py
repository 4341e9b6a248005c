"""The `gymdeck` command, with the stand-in for a pipeline."""

import sys

from gymdeck.cli import main
from tests.runs import stand_in
from training import worker
from training.runs import launch

if __name__ == "__main__":
    launch.WORKER, worker._pipeline = stand_in.MODULE, stand_in.job
    sys.exit(main())
