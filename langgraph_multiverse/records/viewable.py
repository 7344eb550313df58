"""Records that draw themselves, in a file or a notebook. The templates load only when one does."""

from pathlib import Path
from typing import Any

from langgraph_multiverse.records.base import Record
from langgraph_multiverse.records.files import write_bytes
from langgraph_multiverse.values.withholding import Withholder


class Viewable(Record):
    """A record that can be drawn as an HTML page or in a notebook."""

    def to_html(self, path: str | Path | None = None) -> str:
        """One self-contained page, with no script. It is also written to `path`, if that is given."""
        from langgraph_multiverse.render.pages import document

        page = document(*self._view(whole=True))
        if path is not None:
            write_bytes(Path(path), page.encode(errors="backslashreplace"))
        return page

    def _repr_html_(self) -> str:
        from langgraph_multiverse.render.pages import cell

        return cell(*self._view(whole=False))

    def _view(self, *, whole: bool) -> tuple[str, Any]:
        """The name of a template, and its plain data. A notebook gets less than the whole of a long record."""
        return type(self).__name__.lower(), Withholder()(self.model_dump(mode="json"))
