import json
import shutil
import threading

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from envs.core import Episode, Problem, Reply, Step, Turn
from envs.errors import BadInput
from gymdeck.dashboard.tabs.demo.kept import KeptEpisodes
from tests.training.rollout.test_endpoint import StandIn, completion
from tests.training.running import prepared, rows, sides, train, weights
from tests.training.toys import Corridor, always, using
from training import pipeline
from training.config.presets import make_config
from training.config.resolve import changed
from training.evaluation.validation import Point
from training.runs import Run, RunWriter, Stopped
from training.runs.continuing import continued
from training.warm_start import demonstrations, sources, supervise

pytestmark = pytest.mark.slow

LEARN = {"steps": 0, "warm_start_steps": 12, "eval_episodes": 24}


@pytest.fixture(scope="module")
def fitted(tiny_model, tmp_path_factory):
    """A run whose only training is the fit of its top layer."""
    folder = tmp_path_factory.mktemp("fitted")
    return train(folder / "run", tiny_model, env=sides(folder), **LEARN, minutes=100, eval_greedy=True)


def test_the_top_fit_is_a_plain_adapter_that_writes_whole_replies_with_no_grammar(fitted):
    assert {row.method for row in fitted.warm_start()} == {"top_fit"}
    changed = [name for name, value in weights(fitted.path).items() if "lora_B" in name and value.any()]
    assert len(changed) == 1 and "layers.1.mlp.down_proj" in changed[0]
    model, words = (
        AutoPeftModelForCausalLM.from_pretrained(fitted.adapter),
        AutoTokenizer.from_pretrained(fitted.adapter),
    )
    for side in ("left", "right"):
        chat = [
            {"role": "system", "content": fitted.environment["prompt"]},
            {"role": "user", "content": " ".join([side] * 8)},
        ]
        inputs = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert words.decode(written) == json.dumps({"pick": side}) + words.eos_token


def test_going_on_takes_the_weights_and_settings_with_fresh_problems_and_no_further_need_of_the_folder(
    fitted, tmp_path
):
    earlier = shutil.copytree(fitted.path, tmp_path / "earlier")
    settings = continued({"from_run": str(earlier), "steps": 1, "warm_start_steps": 0, "levels": [1]})
    writer = prepared(tmp_path / "later", **settings)
    writer.request_stop()
    with pytest.raises(Stopped):
        pipeline.run(writer)
    shutil.rmtree(earlier)
    pipeline.run(RunWriter(writer.path))
    run = Run(writer.path)
    assert (run.config.env, run.config.seed, run.config.minutes) == (fitted.config.env, 1, None)
    scores = run.results["baseline_agents"]["earlier_run"], run.results["trained_model"]
    assert all(score["all"]["fix_rate"] > 0.85 for score in scores) and not run.results.get("base_model")
    assert [(row.phase, row.fix_rate > 0.85) for row in run.validation()] == [("base_model", True), ("grpo", True)]
    with pytest.raises(BadInput, match="fit no other"):
        make_config(continued({"from_run": str(fitted.path), "model": "some/other"}))


def test_a_data_file_alone_picks_its_source_and_is_kept_with_the_run(tiny_model, tmp_path):
    file = tmp_path / "data.jsonl"
    file.write_text(json.dumps({"prompt": "left", "completion": '{"pick": "left"}'}) + "\n")
    writer = prepared(tmp_path / "run", tiny_model, env=sides(tmp_path), warm_start_from=str(file), warm_start_steps=1)
    writer.request_stop()
    with pytest.raises(Stopped):
        pipeline.run(writer)
    file.unlink()
    sources.read_once.cache_clear()
    pipeline.run(RunWriter(writer.path))
    assert [row.source for row in writer.run.warm_start()] == ["sft"] and "1 used" in writer.run.notices[
        "warm_start_data"
    ]


def test_an_endpoints_best_episodes_are_imitated_within_its_calls_and_its_key_is_not_stored(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("GYMDECK_TEACHER_KEY", "planted-key")
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # It is wrong on every fourth call.
        wrong = {"left": "right", "right": "left"}
        server.answer = lambda body: completion(
            json.dumps(
                {"pick": (str if len(server.requests) % 4 else wrong.get)(body["messages"][-1]["content"].split()[0])}
            )
        )
        teacher = f"big@http://127.0.0.1:{server.server_port}/v1"
        run = train(
            tmp_path / "run",
            tiny_model,
            env=sides(tmp_path),
            warm_start_from=teacher,
            teacher_calls=40,
            minutes=100,
            **LEARN,
        )
        server.shutdown()
    assert 30 < len(server.requests) <= 40 and server.headers[0]["Authorization"] == "Bearer planted-key"
    assert run.results["trained_model"]["all"]["fix_rate"] > 0.85 and "teacher" in run.results["baseline_agents"]
    taught = [
        lesson["transcript"] for episode in json.loads((run.path / "teacher.json").read_text()) for lesson in episode
    ]
    assert taught and all(seen["observations"][0].split()[0] in seen["replies"][0] for seen in taught)
    assert not any(b"planted-key" in file.read_bytes() for file in run.path.rglob("*") if file.is_file())


@pytest.fixture
def taught(monkeypatch):
    """Each step's lessons."""
    steps, backward = [], supervise._Update._backward

    def watched(update, step, progress):
        steps.append(update._teacher.lessons(step, progress))
        return backward(update, step, progress)

    monkeypatch.setattr(supervise._Update, "_backward", watched)
    return steps


@pytest.mark.parametrize(("history", "seen"), [(0, ["a", "b", "c", "d"]), (2, ["abc", "ad"])])
def test_a_kept_episode_is_taught_through_the_runs_window(tiny_model, tmp_path, taught, history, seen):
    turns = [Turn(Reply('{"move": "right"}'), Step(text)) for text in "bcde"]
    name, _ = KeptEpisodes(tmp_path).add("toy", "Walk.", Episode(Problem("", 0, "train", 0), 0, Step("a"), turns))
    settings = {"steps": 0, "warm_start_steps": 1, "warm_start_batch": 1, "history": history}
    train(tmp_path / "run", tiny_model, env=sides(tmp_path), warm_start_from=str(tmp_path / name), **settings)
    assert ["".join(lesson.transcript.observations) for lesson in taught[0]] == seen
    assert sum(sum(lesson.imitate) for lesson in taught[0]) == 4


def test_an_adapter_brings_the_history_that_it_was_trained_with(fitted, tmp_path):
    earlier = shutil.copytree(fitted.path, tmp_path / "earlier")
    RunWriter(earlier).update_config(changed(fitted.config, {"history": 2}))
    for name, given, used in (("plain", {}, 2), ("told", {"history": 1}, 1)):
        settings = {"env": fitted.config.env, "warm_start_from": str(earlier), "steps": 0} | given
        assert train(tmp_path / name, fitted.config.model, **settings).config.history == used


def test_openings_teach_the_first_reply_to_further_problems(tiny_model, tmp_path, taught, monkeypatch):
    monkeypatch.setattr(demonstrations, "_DETOURS", 0)
    settings = {"warm_start_batch": 2, "eval_episodes": 0}
    train(tmp_path, tiny_model, env="sysadmin", steps=0, warm_start_steps=2, **settings)
    assert [[len(lesson.imitate) > 1 for lesson in lessons] for lessons in taught] == [[True] * 2 + [False] * 3] * 2
    assert len({lesson.transcript.observations[0] for lessons in taught for lesson in lessons}) == 10


def test_a_detour_teaches_the_right_opening_and_the_way_back_and_never_the_mistake(
    tiny_model, tmp_path, taught, monkeypatch
):
    monkeypatch.setattr(demonstrations, "_OPENINGS", 0)
    monkeypatch.setattr(demonstrations, "_DETOURS", 1)
    settings = {"warm_start_batch": 6, "eval_episodes": 0}
    train(tmp_path, tiny_model, env="sysadmin", steps=0, warm_start_steps=1, **settings)
    right = {one.transcript.observations[0]: one.transcript.replies[0] for one in taught[0] if one.imitate[0]}
    detours = [lesson for lesson in taught[0] if not lesson.imitate[0]]
    assert len(right) == 6 and len(detours) >= 4
    for lesson in detours:
        assert lesson.transcript.replies[0] != right[lesson.transcript.observations[0]]
        assert len(lesson.imitate) > 1 and all(lesson.imitate[1:])


def test_the_expert_also_labels_the_states_that_the_students_mistakes_reach(tiny_model, tmp_path, monkeypatch, taught):
    monkeypatch.setattr(sources, "_CORRECT_FROM", 2)
    env = using(monkeypatch, Corridor(scripts={"expert": always("right")}))
    train(tmp_path, tiny_model, **env, steps=0, warm_start_steps=4, warm_start_learning_rate=1e-9, history="all")

    def replies(lessons, imitated):
        pairs = [pair for lesson in lessons for pair in zip(lesson.transcript.replies, lesson.imitate, strict=True)]
        return {json.loads(reply)["move"] for reply, flag in pairs if flag == imitated}

    assert (replies(taught[0], True), replies(taught[0], False)) == ({"right"}, set())
    assert replies(taught[2], True) == {"right"} and "left" in replies(taught[2], False)


def test_grpo_that_does_harm_is_undone_and_the_planned_rate_does_none(fitted, tmp_path):
    settings = {"env": fitted.config.env, "from_run": str(fitted.path), "eval_episodes": 24, "temperature": 3}
    settings |= {"steps": 2, "groups": 4, "group_size": 8, "learning_rate": 0.3, "lr_schedule": "constant"}
    harmed = train(tmp_path / "harmed", fitted.config.model, **settings | {"eval_greedy": True})
    expected = weights(fitted.path)
    assert "kept_best" in harmed.notices and not harmed.ended_on.changed
    assert all(torch.equal(value, expected[name]) for name, value in weights(harmed.path).items())
    held = train(tmp_path / "held", fitted.config.model, **settings | {"eval_greedy": True, "learning_rate": None})
    assert held.plan.measured.taught == "top_fit" and {row.learning_rate for row in harmed.steps()} == {0.3}
    assert "kept_best" not in held.notices and 0 < held.steps()[-1].learning_rate == held.config.learning_rate
    moved = [name for name, value in weights(held.path).items() if not torch.equal(value, expected[name])]
    assert moved and all(".mlp.down_proj." in name for name in moved) and len(moved) == 2
    assert all(row["fixed"] for row in rows(held.path) if row["phase"] == "trained_model")


def test_earlier_weights_that_scored_higher_are_kept_however_small_their_lead():
    earlier, later = Point("GRPO step 4", [1] * 8 + [0] * 4), Point("GRPO step 20", [0, 1] * 6)
    assert earlier.beats(later) and not later.beats(earlier) and not later.beats(later)
    assert (earlier.step, later.step) == (4, 20)


def test_luck_on_a_few_problems_does_not_undo_a_higher_score_on_many():
    assert not Point("the start", [1, 0, 0, 0]).beats(Point("GRPO step 9", [0] * 4 + [1] * 20))


def test_a_warm_start_goes_back_to_earlier_weights_only_for_a_clear_lead():
    later = Point("warm-start step 100", [0, 0, 0, 1] + [1] * 12)
    assert not Point("warm-start step 50", [1, 1, 0, 0] + [1] * 12).beats(later)
    assert Point("warm-start step 50", [1] * 16).beats(later)
