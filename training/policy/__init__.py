"""The model: loading it, turning chats into tokens, sampling from it and scoring what it sampled."""

import logging
import os
import sys

from training.machine import telemetry

telemetry.turn_off()
# `kernels` fetches code from the Hub and runs it. bitsandbytes calls it on import, on some processors, and has no
# switch. Every library has its own code to fall back on where the package is missing, so it is made to look missing.
sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
os.environ["USE_HUB_KERNELS"] = "0"  # Or a plain `from_pretrained`, as in a user's code, would insist on it.

# bitsandbytes would warn of that in every run, since PEFT imports it.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
