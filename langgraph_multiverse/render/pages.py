"""The templates, for the console's pages and for the files and notebook cells that stand alone."""

import base64
import hashlib
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files

from jinja2 import ChoiceLoader, Environment, PackageLoader
from markupsafe import Markup

from langgraph_multiverse.advice import Audience, worded
from langgraph_multiverse.render import charts, digests, formats, timeline, tree
from langgraph_multiverse.values.withholding import Withholder

REPORT_FORMAT = 1


def _printed(audience: Audience, value: object) -> object:
    """What a template prints for a value: text is worded for its audience, withheld and made visible."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return formats.visible(_withheld(worded(value, audience)).replace("\r\n", "\n"))
    return "" if value is None else value


def _withheld(text: str) -> str:
    """Text with stand-ins for its secrets.

    Runs come with stand-ins already. This is for what is said about them: results, branches and errors.
    """
    if " " not in text and "://" not in text:  # An id, or one of the console's own links, which hold its token.
        return text
    withheld: str = Withholder(tag=lambda _: "0").rewritten(text)
    return withheld


def policy_hash(inline: str) -> str:
    """What a content security policy says to allow one inline script or style sheet."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


def environment(*packages: str, url: Callable[..., str] | None = None) -> Environment:
    """The templates of these packages and of this one, with their helpers.

    With `url`, pages link to other views and load what is long on demand. Without, they hold it all.
    """
    loader = ChoiceLoader([PackageLoader(package) for package in (*packages, __package__)])
    templates = Environment(
        loader=loader,
        autoescape=True,
        finalize=partial(_printed, "console" if url else "python"),
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(url=url, charts=charts, digests=digests, formats=formats, lanes=timeline, tree=tree)
    templates.filters.update(
        many=formats.count,
        money=formats.money,
        duration=formats.duration,
        moment=formats.moment,
        percent=formats.percent,
        intervention=digests.intervention,
        shorten=digests.shorten,
        grouped="{:,}".format,
    )
    return templates


@cache
def style_sheet() -> str:
    """The CSS that pages, reports and notebook cells share."""
    return (files(__package__) / "static" / "multiverse.css").read_text(encoding="utf-8")


def document(kind: str, data: object) -> str:
    """A whole page. Its own policy forbids scripts and every request."""
    return _render("document.html", kind, data, style_hash=Markup(policy_hash(style_sheet())), format=REPORT_FORMAT)


def cell(kind: str, data: object) -> str:
    """A notebook's output. The styles apply to it alone."""
    return _render("cell.html", kind, data)


@cache
def _standalone() -> Environment:
    return environment()


def _render(template: str, kind: str, data: object, **context: object) -> str:
    return _standalone().get_template(template).render(kind=kind, data=data, style=Markup(style_sheet()), **context)
