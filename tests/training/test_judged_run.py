import json
import threading

import pytest

from envs.user.table import mcp_tools
from tests.envs.rewards.playing import DOUBLES
from tests.envs.user.test_mcp import hosted, shop
from tests.training.rollout.test_endpoint import StandIn, completion
from tests.training.running import rows, train

KEY = "planted-judge-key"
CAP = 100


@pytest.mark.slow
def test_the_judges_cap_ends_grpo_with_the_test_intact_and_its_key_in_no_file(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("GYMDECK_JUDGE_KEY", KEY)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, DOUBLES)))
    (tmp_path / "step.py").write_text("def step(completion, trainer_state): return trainer_state.global_step")
    with StandIn() as server:
        server.answer = lambda body: completion(json.dumps({"reason": f"Says {KEY}.", "score": body["seed"] % 11}))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        options = {"judge": f"big@http://127.0.0.1:{server.server_port}/v1", "rubric": "It is right."}
        options |= {"judge_calls": CAP, "reward": f"judge,{tmp_path}/step.py"}
        settings = {"steps": 1000, "group_size": 4, "eval_episodes": 4, "max_new_tokens": 4}
        run = train(tmp_path / "run", tiny_model, env=f"{tmp_path}/rows.jsonl", env_options=options, **settings)
        server.shutdown()
    steps = rows(run.path, "steps")
    assert 0 < len(steps) < CAP / 4 and len(server.requests) <= CAP
    assert [row["parts"]["step"] for row in steps] == list(range(len(steps)))
    results = json.loads((run.path / "metrics" / "results.json").read_text())
    assert results["trained_model"]["all"]["episodes"] == 4
    assert "Says [hidden]." in (run.path / "episodes.jsonl").read_text()
    assert not [file for file in run.path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("is_judged", [False, True])
def test_max_requests_bounds_an_mcp_server_beyond_this_machine(tmp_path, tiny_model, monkeypatch, is_judged):
    monkeypatch.setattr(mcp_tools, "is_loopback", lambda host: False)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, DOUBLES)))
    received = []
    with StandIn() as judge, hosted(shop(), guard=received.append) as port:
        judge.answer = lambda body: completion(json.dumps({"reason": "Fair.", "score": body["seed"] % 11}))
        threading.Thread(target=judge.serve_forever, args=(0.01,), daemon=True).start()
        options = {"tools": f"127.0.0.1:{port}", "tool_names": "buy"}
        if is_judged:
            options |= {"judge": f"big@http://127.0.0.1:{judge.server_port}/v1", "rubric": "It is right."}
        settings = {"steps": 200, "max_requests": 400, "max_new_tokens": 4}
        run = train(tmp_path / "run", tiny_model, env=f"{tmp_path}/rows.jsonl", env_options=options, **settings)
        judge.shutdown()
    assert run.steps() and 200 < len(received) <= 400 and "max_requests" in run.notices["cut_short"]
