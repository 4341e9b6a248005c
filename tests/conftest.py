import gc
import os

import pytest

from tests import tiny

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# With torch and Gradio loaded, each full collection takes half a second.
gc.set_threshold(20_000, 20, 50)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with a chat template."""
    return tiny.build(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def real_model():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
