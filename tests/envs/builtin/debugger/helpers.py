import re

from envs.builtin.debugger.listing import functions
from envs.builtin.debugger.programs import all_bugs
from envs.builtin.debugger.replies import write


def problem_of(env, bug, lap=0):
    """A Problem that plays `bug`. Each lap gives it other tests and names."""
    place = (bug.program.level, bug.program.split)
    peers = [other for other in all_bugs() if (other.program.level, other.program.split) == place]
    return env.problem(peers.index(bug) + lap * len(peers), bug.program.split, bug.program.level)


def fix(code):
    return write("wrong result", "a bug", "high", code)


def shown_tests(text):
    """The function, arguments and expected value of each assertion, as source text."""
    return re.findall(r"^assert (\w+)\((.*)\) == (.*)$", text, re.MULTILINE)


def hard_coding(observations):
    """Code that answers every test shown so far from a table, and is the buggy program otherwise."""
    tests = shown_tests("\n".join(observations))
    name = tests[0][0]
    table = "".join(f"    if list(args) == [{args}]:\n        return {value}\n" for _, args, value in tests)
    original = functions(observations[0])[name].replace(f"def {name}(", "def original(")
    return f"{original}\ndef {name}(*args):\n{table}    return original(*args)"
