"""Run folders written with the real writer, in which a script that improves on schedule stands for the model."""

import io
import random
from contextlib import closing
from statistics import fmean

from PIL import Image

from envs import registry
from envs.attempt import play_script
from envs.core import End, Episode, Problem, Reply, Step, Turn
from envs.serve.wire import describe_format
from training import report
from training.config.presets import make_config
from training.runs import RunWriter, create, files
from training.runs.records import StepRow, ValidationRow, WarmStartRow

BEFORE_GRPO = ("check", "load", "baselines", "base_model", "warm_start")
TABLE = "Review;Label\n" + "".join(
    f"It was {word}, visit {visit};{label}\n"
    for visit in range(20)
    for word, label in (("fine", "good"), ("awful", "bad"))
)


def begin(root, name, **settings):
    """A run that looks live for a minute after each write."""
    writer = RunWriter(create(make_config({"steps": 40, **settings}), root / name).path)
    writer.begin("grpo", writer.config.steps)
    return writer


def add_steps(writer, count, **fields):
    for step in range(writer.status.step + 1, writer.status.step + count + 1):
        share = min(1.0, 0.2 + step / 50)
        row = {"reward": share, "fix_rate": share, "loss": 0.0, "seconds": 1 + random.random()}
        writer.add_step(StepRow(step=step, **row | fields))


def add_validation(writer):
    """Seven points that rise from 0 to 0.9: the base model, three in the warm start and three in GRPO."""
    warm, steps = writer.config.warm_start_steps, writer.status.step
    points = [("base_model", 0), *(("warm_start", warm * third // 3) for third in (1, 2, 3))]
    points += [("grpo", steps * third // 3) for third in (1, 2, 3)]
    for (phase, step), score in zip(points, (0, 0.3, 0.55, 0.7, 0.78, 0.85, 0.9), strict=True):
        interval = max(score - 0.08, 0), score + 0.08
        scores = {"reward": score, "fix_rate": score, "reward_interval": interval, "fix_rate_interval": interval}
        row = ValidationRow(phase=phase, step=step, seconds=score, episodes=64, **scores)
        files.append(writer.path / files.VALIDATION, row.model_dump_json().encode() + b"\n")


def episode(text="<bash>df</bash>", reward=1.0, task="disk", seen="ok", reason=None):
    turn = Turn(Reply(text), Step(seen, reward, True, reward > 0, {"outcome": reward}, reason=reason))
    return Episode(Problem(task, 0, "train", 0), 0, Step(seen), [turn], End.DONE, reward)


def played(root, name, state="finished", steps=40, problems=12, charts=False, **settings):
    """A whole run on the default environment, with real episodes and the real report."""
    writer = begin(root, name, eval_episodes=problems, **settings)
    rng = random.Random(name)
    with closing(registry.load(registry.DEFAULT)) as env:
        record = {"name": env.name, "prompt": env.prompt, "action_format": describe_format(env.action_format)}
        writer.write_json("environment.json", record | {"examples": env.examples()})

        def play(problem, skill):
            script = env.scripts["expert" if rng.random() < skill else "random"]
            return play_script(env, problem, script, rng.getrandbits(32), 3)

        def score(key, skill):
            tests = [env.problem(seed, "test", seed % 2) for seed in range(problems)]
            writer.add_episodes(key, None, enumerate(play(problem, skill) for problem in tests))

        for key, skill in {
            "baseline:expert": 1,
            "baseline:random": 0,
            "base_model": 0,
            "warm_start_model": 0.4,
        }.items():
            score(key, skill)
        for step in range(1, writer.config.warm_start_steps + 1):
            scores = {} if step % 10 else {"validation_reward": step / 130, "validation_fix_rate": step / 110}
            loss = 3 / step**0.7 + rng.random() / 10
            writer.add_warm_start(WarmStartRow(step=step, source="expert", loss=loss, seconds=1.0, **scores))
        for phase in BEFORE_GRPO:
            writer.complete(phase)
        for step in range(1, steps + 1):
            skill = 0.35 + 0.6 * step / writer.config.steps
            group = [play(env.problem(step, "train", 0), skill) for _ in range(4)]
            writer.add_episodes("grpo", step, [(0, each) for each in group])
            fields = {"reward": fmean(each.reward for each in group), "fix_rate": fmean(each.fixed for each in group)}
            more = {"entropy": 1 - skill, "level": step // 25, "flat_groups": rng.random() / 2, "reply_tokens": 12}
            add_steps(writer, 1, loss=rng.gauss(0, 0.01), parts=group[0].parts, **fields, **more)
        if state == "finished":
            score("trained_model", 0.95)
    (writer.path / "train.log").write_text("".join(f"step {step} is done\n" for step in range(1, steps + 1)))
    report.write(writer, final=charts)
    if state != "running":
        writer.end(state, "Out of memory. Lower token_budget, and resume." if state == "failed" else None)
    return writer


def picture():
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "PNG")
    return file.getvalue()
