"""One module a command, with `configure(parser)` and `run(args) -> int`. Its docstring is its help.

Heavy imports belong inside `run`, since `gymdeck --help` imports every command.
"""
