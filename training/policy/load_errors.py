"""Why a model could not be loaded, in words that name the remedy."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError

from envs.errors import BadInput

NAME_THE_BASE = "Give the base model as the model, and the adapter's folder in warm_start_from."


@contextmanager
def explained(name: str, base_of: Path | None = None) -> Iterator[None]:
    """Turns a failure to load `name` into BadInput. `base_of` is the adapter that asked for it, if one did."""
    try:
        yield
    except (OSError, ValueError, ImportError, NotImplementedError, SafetensorError) as error:
        advice = (
            f" It is the base model of the adapter in {base_of}. If it has moved: {NAME_THE_BASE}" if base_of else ""
        )
        raise BadInput(_why_not(name, error) + advice) from None


def _is_gguf(name: str) -> bool:
    if os.path.isdir(name):
        return any(Path(name).glob("*.gguf")) and not any(Path(name).glob("*.safetensors"))
    return "gguf" in Path(name).name.lower()


def _why_not(name: str, error: BaseException) -> str:
    text = str(error)
    cause = error.__cause__ or error.__context__
    if _is_gguf(name):
        return (
            f"The model {name!r} is in GGUF, llama.cpp's format, which cannot be trained. Choose the model that it was "
            "made from, which has safetensors weights and usually the same name without GGUF."
        )
    if unknown_type := re.search(r"model type `(.+?)` but Transformers does not recognize", text):
        return (
            f"The model {name!r} has the architecture {unknown_type[1]}, which the installed transformers does not "
            "support. Choose another model."
        )
    if isinstance(error, ImportError | NotImplementedError):
        return (
            f"The model {name!r} needs a package or a kind of quantization that is not available here. Choose its "
            f"unquantized version. The cause: {(text.strip().splitlines() or [type(error).__name__])[0][:300]}"
        )
    if isinstance(cause, GatedRepoError):
        return f"The model {name!r} is gated. Accept its licence on the Hub, and set HF_TOKEN."
    if isinstance(cause, RepositoryNotFoundError | HFValidationError) or isinstance(error, HFValidationError):
        return (
            f"The model {name!r} was not found, as a folder or on the Hub. Check its spelling (owner/name), "
            "or set HF_TOKEN if it is private."
        )
    if "trust_remote_code" in text:
        return f"The model {name!r} needs its own code to run, which Gymdeck never loads. Choose another."
    if "safetensors" in text and not isinstance(error, SafetensorError):
        return f"The model {name!r} has no safetensors weights, and Gymdeck never loads pickled ones. Choose another."
    return (
        f"The model {name!r} could not be loaded. Check its spelling (owner/name, or a folder), that it is a text "
        f"generation model, and the network. The cause: {(text.splitlines() or [type(error).__name__])[0][:300]}"
    )
