"""The commands that teach: `demo` for people, and `skill` for coding agents."""

from typing import TYPE_CHECKING, Annotated

from langgraph_multiverse.cli.options import option

if TYPE_CHECKING:
    from langgraph_multiverse.cli.terminal import Terminal


def demo(
    terminal: "Terminal",
    db: Annotated[str, option("--db", "PATH", "Where to record. Its threads are kept.")] = "multiverse-demo.db",
    model: Annotated[
        str | None, option("--model", "PROVIDER:NAME", "A real model, which you pay for, instead of the scripted one.")
    ] = None,
    budget: Annotated[int, option("--budget", "CALLS", "The most live model calls for each search.", min=0)] = 1_000,
) -> int:
    """Watch an agent fail, be blamed and be fixed. Offline.

    \b
    Examples:
      multiverse demo
      multiverse demo --model openai:gpt-4o-mini
    """
    from langgraph_multiverse.cli.tour import Tour

    return Tour(terminal, db, model, budget).run()


def skill(terminal: "Terminal") -> None:
    """Print a skill file that teaches a coding agent these commands.

    \b
    Example:
      multiverse skill > SKILL.md
    """
    from importlib.resources import files

    text = (files("langgraph_multiverse") / "skills" / "multiverse" / "SKILL.md").read_text(encoding="utf-8")
    terminal.document({"skill": text})
    for line in text.splitlines():
        terminal.line(line)
