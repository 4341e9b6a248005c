"""Train an agent, in the foreground.

Flags beat the config file, which beats the preset. Ctrl-C saves a checkpoint and stops.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from gymdeck.commands._shared import add_env_flags, credential, env_options

if TYPE_CHECKING:
    from training.config import RunConfig


def configure(parser: argparse.ArgumentParser) -> None:
    from gymdeck.commands._settings import add_setting_flags
    from training.config import RunConfig

    parser.usage = "%(prog)s [CONFIG] [--env ENV] [--model MODEL] [--out DIR] [settings]"
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="A TOML, JSON or YAML file of settings")
    parser.add_argument("--out", metavar="DIR", help="A new folder for the run. Default: among the dashboard's runs")
    parser.add_argument("--dry-run", action="store_true", help="Print the resolved config as JSON and stop")
    add_env_flags(parser)
    add_setting_flags(parser, RunConfig.model_fields)


def _resolve(args: argparse.Namespace) -> tuple[RunConfig, str | None]:
    from envs.errors import BadInput
    from gymdeck.commands._settings import given_settings
    from training.config.files import read_settings
    from training.config.presets import make_config, merge_options
    from training.runs.continuing import continued
    from training.workers.worker import world_size

    in_file, flags = read_settings(args.config) if args.config else {}, given_settings(args)
    out = in_file.pop("out", None)
    options = merge_options(in_file.get("env_options"), flags.get("env_options"), env_options(args))
    settings = in_file | flags | {"env_options": options}
    if (ranks := world_size()) > 1:
        if str(settings.get("processes", 1)) not in ("1", str(ranks)):
            raise BadInput(f"processes is {settings['processes']}, but the launcher started {ranks}. Leave it out.")
        settings["processes"] = ranks
    return make_config(continued(settings)), args.out or out


def run(args: argparse.Namespace) -> int:
    config, out = _resolve(args)
    if args.dry_run:
        from envs.secret_options import require_storable
        from training.config.resolve import preview

        require_storable(config.env_options)
        print(json.dumps(preview(config).model_dump(mode="json"), indent=2))
        return 0

    from training.console.foreground import be_rank, follow
    from training.workers.control import start
    from training.workers.worker import world_size

    if world_size() > 1:
        be_rank(lambda: start(config, None, out, in_this_process=True), Path(out) if out else None)
    return follow(lambda: start(config, None, out, credential()))
