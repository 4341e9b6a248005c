"""The Demo's layout and handlers."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import gradio as gr

from envs.attempt import Attempt
from envs.core import End, Transcript
from envs.errors import BadInput, GymdeckError
from gymdeck.dashboard.render import note, panel, render
from gymdeck.dashboard.state import DashboardState
from gymdeck.dashboard.tabs.demo.contest import MAX_PROMPT_CHARS, Contests, Subject, nth_problem, weights_of
from gymdeck.dashboard.tabs.demo.games import Game
from gymdeck.dashboard.tabs.setup_tab import SetupTab
from gymdeck.dashboard.visibility import kind_of, short_name
from gymdeck.dashboard.web.events import Event, Events, Updates, Who

BASE = "Base model only"
_PROBLEMS = 1000


class DemoTab:
    def __init__(self, deck: DashboardState, setup: SetupTab, contests: Contests) -> None:
        self._deck, self._setup, self._contests = deck, setup, contests
        self._chosen = gr.Dropdown([BASE], value=BASE, label="Agent", allow_custom_value=True, elem_id="agent")
        self._about = panel(name="agent-about")
        self._picked = gr.Checkbox(label="picked", visible=False)
        with gr.Tabs():
            with gr.Tab("Prompt", render_children=True):
                with gr.Row(elem_classes="bottom"):
                    self._prompt = gr.Textbox(label="Prompt", placeholder="Describe a problem", max_lines=10, scale=5)
                    self._ask = gr.Button("Ask", variant="primary", scale=0, min_width=96)
                self._examples = panel(name="examples")
                self._answers = panel(name="answers")
            with gr.Tab("Watch", render_children=True):
                with gr.Row(elem_classes="bottom"):
                    self._number = gr.Textbox(label="Test problem", placeholder="any, or 1, 2, 3", max_lines=1, scale=5)
                    self._watch = gr.Button("Play it", variant="primary", scale=0, min_width=96)
                self._games = panel(name="games")
            with gr.Tab("Play it yourself", render_children=True):
                self._game = panel(name="game")
                with gr.Row(elem_classes="bottom", visible=False) as self._move:
                    self._reply = gr.Textbox(label="Your action", max_lines=20, scale=5, elem_classes="mono")
                    self._send = gr.Button("Send", variant="primary", scale=0, min_width=96)
                self._remark = panel(name="game-message")
                with gr.Row(elem_classes="actions"):
                    self._new = gr.Button("New problem")
                    self._keep = gr.Button("Keep it as warm-start data", variant="primary", visible=False)

    def wire(self, events: Events, opened: Any, blocks: gr.Blocks) -> None:
        subject = [self._chosen, *self._setup.inputs]
        about: dict[str, Any] = {"errors": self._about, "trigger_mode": "always_last"}
        shown = [self._chosen, self._examples, self._picked, self._answers, self._games]
        events.on([opened], self.list_agents, Who.ANYONE, inputs=[*subject, self._picked], outputs=shown, **about)
        events.on([self._chosen.input], self.choose_agent, Who.ANYONE, inputs=subject, outputs=shown, **about)
        events.on([self._examples.click], self.use_example, Who.ANYONE, inputs=subject, outputs=[self._prompt], **about)
        asked = [self._ask.click, self._prompt.submit]
        events.on(asked, self.ask, Who.ANYONE, inputs=[*subject, self._prompt], errors=self._answers)
        watched = [self._watch.click, self._number.submit]
        events.on(watched, self.watch, Who.ANYONE, inputs=[*subject, self._number], errors=self._games)
        game: dict[str, Any] = {"outputs": [self._game, self._move, self._reply, self._keep], "errors": self._remark}
        events.on([self._new.click], self.new_game, Who.ANYONE, inputs=subject, **game)
        events.on([self._send.click, self._reply.submit], self.move, Who.ANYONE, inputs=[self._reply], **game)
        events.on([self._keep.click], self.keep_game, Who.OWNER, **game)

        def leave(request: gr.Request) -> None:
            self._deck.games.end(request.session_hash or "")

        blocks.unload(leave)

    def _subject(self, event: Event, name: str | None = None) -> Subject:
        name = name or event.text(self._chosen)
        if name not in ("", BASE):
            return self._contests.subject(event.viewer, name, {})
        subject = self._contests.subject(event.viewer, "", self._setup.settings(event) if event.viewer.owner else {})
        if credential := event.viewer.owner and self._setup.credential(event):
            self._deck.remember(subject.config.env, credential)
        return subject

    def list_agents(self, event: Event) -> Iterator[Updates]:
        """Until someone has chosen, the newest run with weights is offered."""
        names = [run.name for run in self._deck.runs.all() if not run.damage and weights_of(run)]
        name = event.text(self._chosen)
        if not event[self._picked] or name not in (*names, BASE):
            name = next(iter(names), BASE)
        yield {self._chosen: gr.update(choices=[*names, BASE], value=name)}
        yield self._describe(self._subject(event, name))

    def choose_agent(self, event: Event) -> Iterator[Updates]:
        yield {self._picked: True, self._answers: "", self._games: "", self._examples: ""}
        yield self._describe(self._subject(event))

    def _describe(self, subject: Subject) -> Updates:
        model, spec = short_name(subject.config.model), subject.config.env
        env = "a server" if kind_of(spec) == "url" else short_name(spec)
        if subject.run:
            about = f"{model} on {env}: the base model beside this run's {subject.sides()[-1].detail}."
        else:
            about = f"{model}, untrained, with the prompt of {env}. Runs appear here once they have saved weights."
        examples = render("demo", "examples", prompts=self._contests.examples(subject))
        return {self._about: render("parts", "remark", text=about), self._examples: examples}

    def use_example(self, event: Event) -> Updates:
        examples = {str(index): text for index, text in enumerate(self._contests.examples(self._subject(event)))}
        return {self._prompt: examples[event.picked]} if event.picked in examples else {}

    def ask(self, event: Event) -> Iterator[Updates]:
        subject = self._subject(event)
        for sides in self._contests.ask(subject, event.text(self._prompt)):
            yield {self._answers: render("demo", "answers", sides=subject.shown([asdict(side) for side in sides]))}

    def watch(self, event: Event) -> Iterator[Updates]:
        subject, typed = self._subject(event), event.text(self._number)
        if typed and not (typed.isdecimal() and len(typed) < 6 and 1 <= int(typed) <= _PROBLEMS):
            raise BadInput(f"Give a problem's number, from 1 to {_PROBLEMS}, or leave the box empty for any.")
        number = int(typed) - 1 if typed else random.randrange(min(subject.config.eval_episodes or 64, _PROBLEMS))
        for sides in self._contests.watch(subject, number):
            yield {self._games: render("demo", "games", sides=sides)}

    def new_game(self, event: Event) -> Updates:
        subject = self._subject(event)
        self._contests.admit_move(event.viewer)
        self._deck.games.end(event.viewer.session)
        env, config = self._contests.open_env(subject), subject.config
        try:
            # A training problem, because what is played here may be trained on.
            problem = nth_problem(env, config, random.randrange(_PROBLEMS), "train")
            attempt = Attempt(env, problem, 0, config.max_turns, config.max_observation_chars)
        except BaseException:
            env.close()
            raise
        game = Game(config.env, env, attempt, event.viewer.owner)
        self._deck.games.add(event.viewer.session, game)
        return self._show(game, event)

    def move(self, event: Event) -> Updates:
        game, reply = self._deck.games.get(event.viewer.session), event.text(self._reply)
        if not reply or len(reply) > MAX_PROMPT_CHARS:
            raise BadInput(f"Write an action, of at most {MAX_PROMPT_CHARS:,} characters.")
        self._contests.admit_move(event.viewer)
        if kind_of(game.spec) != "built-in":
            self._deck.access.require_owner(event.viewer)
            self._deck.require_free(game.spec)
        try:
            game.act(reply)
        except BadInput:
            raise
        except GymdeckError:  # After an outage or a crash nobody knows what state the environment is in.
            game.attempt.finish(End.UNSCORED)
            raise
        return self._show(game, event)

    def keep_game(self, event: Event) -> Updates:
        game = self._deck.games.get(event.viewer.session)
        episode = game.attempt.episode
        turns = [turn for turn in episode.turns if turn.valid]  # An invalid reply changed nothing, and is no example.
        if game.kept or not turns:
            raise BadInput(
                "This episode has been kept already." if game.kept else "It has no valid action to learn from."
            )
        seen = (episode.start.observation, *(turn.step.observation for turn in turns))
        messages = Transcript(seen, tuple(turn.reply.text for turn in turns)).messages(game.env.prompt)[:-1]
        name, count = self._deck.datasets.keep(game.env.name, messages)
        game.kept = True
        where = f"Kept in {name}, which now holds {count}. Choose it in Training, under Warm start, as examples (SFT)."
        return self._show(game, event) | {self._remark: note(where, "good")}

    def _show(self, game: Game, event: Event) -> Updates:
        attempt = game.attempt
        return {
            self._game: render("demo", "own_game", prompt=game.env.prompt, episode=attempt.episode.record()),
            self._move: gr.update(visible=not attempt.over),
            self._reply: "",
            self._keep: gr.update(visible=attempt.over and event.viewer.owner and not game.kept),
            self._remark: "",
        }
