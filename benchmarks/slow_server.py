"""A server that a run must still finish on: one session, 300 ms of latency, 50 turns, and long observations."""

from __future__ import annotations

import random
import socket
import time
from typing import Any, Literal

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel, Field

_LATENCY, _TURNS = 0.3, 50
_SERVICES = ("billing", "search", "mail", "storage")

app = FastAPI(description="You are on call. Each turn, restart the service whose log has errors.")
state: dict[str, Any] = {}


class Reset(BaseModel):
    seed: int = 0


class Action(BaseModel):
    service: Literal["billing", "search", "mail", "storage"]
    justification: str = Field(description="Why this service")
    message: str = Field(description="What to tell the customers")


def _reply(reward: float) -> dict[str, Any]:
    time.sleep(_LATENCY)
    rng = random.Random(f"{state['seed']} {state['turn']}")
    state["failing"] = rng.choice(_SERVICES)
    log = [
        f"{service} {'ERROR' if service == state['failing'] else 'INFO'} handled request {rng.randrange(10**4)} in time"
        for service in rng.choices(_SERVICES, k=24)
    ]
    return {
        "observation": {"turn": state["turn"], "log": "\n".join(log)},
        "reward": reward,
        "done": state["turn"] >= _TURNS,
    }


@app.post("/reset")
def reset(body: Reset) -> dict[str, Any]:
    state.update(seed=body.seed, turn=0)
    return _reply(0.0)


@app.post("/step")
def step(action: Action) -> dict[str, Any]:
    state["turn"] += 1
    return _reply(float(action.service == state["failing"]))


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
