"""The model: loading it, turning chats into tokens, sampling from it and scoring what it sampled."""

import logging

# PEFT imports bitsandbytes in every run, and on a CPU that warns of an optional kernel which we never load.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
