"""The child's side of `training.policy.model_process`."""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import transformers

from envs.core import Reply
from envs.errors import BadInput, GymdeckError
from training.policy import loading
from training.policy.agent import ModelAgent
from training.policy.engine import Engine
from training.policy.loading import Policy
from training.policy.model_process import ModelInfo, Request


class _Host:
    """Holds one base model, and swaps adapters on it."""

    def __init__(self) -> None:
        self.info: ModelInfo | None = None
        self._policy: Policy | None = None
        self._engine: Engine | None = None
        self._base: object = None
        self._adapter: object = None

    def serve(self, request: Request, say: Callable[[str], None]) -> list[Reply | None]:
        config, weights = request.config, request.weights
        if weights and not any(weights.glob("*.safetensors")):
            raise BadInput(f"{weights} holds no weights. It may have been pruned: choose a later checkpoint.")
        name, adapter = (
            (config.model, weights) if not weights or loading.holds_adapter(weights) else (str(weights), None)
        )
        if loading.holds_adapter(folder := Path(name).expanduser()):
            name, adapter = loading.adapter_base(folder), adapter or folder
        base = (name, _version(Path(name)), config.precision, config.load_in_4bit)
        if base != self._base:
            self._forget()
            progress = say if request.action_format is None else lambda message: None
            self._policy = loading.load(name, config.precision, four_bit=config.load_in_4bit, progress=progress)
            self._base, self.info = base, _describe(config.model, self._policy)
        if request.action_format is None:
            return []
        agent = ModelAgent(
            self._engine_for(adapter),
            config,
            request.prompt,
            request.action_format,
            greedy=request.greedy,
            on_text=say if request.stream else None,
        )
        return agent.reply(request.episodes)

    def _engine_for(self, adapter: Path | None) -> Engine:
        wanted = adapter and (adapter, _version(adapter))
        if self._engine is None or wanted != self._adapter:
            assert self._policy is not None
            policy, self._engine = self._policy, None
            try:
                self._policy = (
                    loading.with_adapter_from(policy, adapter) if adapter else loading.without_adapter(policy)
                )
            except BaseException:
                self._forget()  # Half an adapter may be left in it.
                raise
            self._engine, self._adapter = Engine(self._policy), wanted
        return self._engine

    def _forget(self) -> None:
        self.info = self._policy = self._engine = self._base = self._adapter = None
        gc.collect()


def _version(folder: Path) -> list[int]:
    """Weights can be written again under the same name."""
    return sorted(file.stat().st_mtime_ns for file in folder.glob("*.safetensors"))


def _describe(name: str, policy: Policy) -> ModelInfo:
    model, chat = policy.model, policy.chat()
    size = model.num_parameters(), model.get_memory_footprint()
    return ModelInfo(name, policy.device.type, policy.precision, *size, chat.can_think)


def main(connection: Connection) -> None:
    transformers.logging.disable_progress_bar()
    host = _Host()
    while True:
        request = connection.recv()
        try:
            answer = "result", host.serve(request, lambda text: connection.send(("text", text)))
        except ConnectionError:
            return
        except GymdeckError as error:
            connection.send(("error", error, host.info))
        except Exception as error:
            traceback.print_exc()
            connection.send(("error", GymdeckError(f"The model failed: {type(error).__name__}: {error}"), host.info))
        else:
            connection.send((*answer, host.info))


if __name__ == "__main__":
    try:
        main(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit(0)  # The parent has gone.
