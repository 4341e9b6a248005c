"""Plays the agent in this folder against a server: `python play.py URL [EPISODES] [--reset-args JSON]`.

It needs Gymdeck to be installed. A private server's token goes in GYMDECK_ENV_TOKEN.
"""

import argparse
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from envs.errors import GymdeckError
from training.publish import ExportedAgent


def main(url: str, episodes: int, reset_args: str | None) -> None:
    options = {"reset_args": reset_args} if reset_args else {}
    with closing(ExportedAgent(Path(__file__).parent)) as agent, ExitStack() as opened:
        if "reset_args" in agent.private_options and not reset_args:
            print("The run had reset_args, which are private. To play as it did, give --reset-args.", file=sys.stderr)
        env = opened.enter_context(closing(agent.connect(url, options)))
        for episode in agent.play(env, episodes):
            lines = [episode.start.observation]
            for turn in episode.turns:
                lines += [f"> {turn.reply.text}", turn.step.observation]
            lines.append(f"Reward: {episode.reward}. Ended: {episode.error or episode.last.reason or episode.end}.\n")
            print("".join(letter for letter in "\n".join(lines) if letter.isprintable() or letter in "\n\t"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("episodes", type=int, nargs="?", default=1)
    parser.add_argument("--reset-args", metavar="JSON", help="Sent with every reset. A value may be env:VARIABLE")
    try:
        main(**vars(parser.parse_args()))
    except GymdeckError as error:
        sys.exit(str(error))
