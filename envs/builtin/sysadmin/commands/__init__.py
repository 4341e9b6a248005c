"""The commands that read and change the machine. Text tools such as `cat`, `grep` and `sed` are bashkit's own."""

from collections.abc import Mapping

from envs.builtin.sysadmin.commands import editing, find, listing, network, processes, services, system
from envs.builtin.sysadmin.commands.call import Command

COMMANDS: Mapping[str, Command] = {
    **editing.COMMANDS,
    **find.COMMANDS,
    **listing.COMMANDS,
    **network.COMMANDS,
    **processes.COMMANDS,
    **services.COMMANDS,
    **system.COMMANDS,
}

NOT_INSTALLED = (
    *("pr", "shuf", "uuidgen", "jq", "yq", "tar", "zip", "unzip", "make", "rg", "parallel", "retry", "http", "times"),
    *("assert", "csv", "dotenv", "glob", "json", "log", "semver", "template", "tomlq", "verify"),
)
"""bashkit's commands that read the host's clock or entropy, vary in order, or are not Linux commands at all."""
