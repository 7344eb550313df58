"""The `multiverse` command.

`main` lists the commands. Each is a function in `commands/`, which takes its flags from `options`, and prints with
`views/` through `terminal`. `running` is what happens around every command, and `exits` has the exit codes.

- `parsing` turns the text of a flag into a value, and `resolve` opens the database, graph and runs that flags name.
- `user_code`, `graphs` and `earlier_code` import the user's objects, their graph, and their graph at a git commit.
- `analysis_command`, `replaying`, `repl` and `tour` are the bodies of the analyses, `replay`, `shell` and `demo`.

A command imports the rest of the package inside its function, so that `--help` is quick.
"""

from langgraph_multiverse.cli.main import main

__all__ = ["main"]
