"""A stored repair as the files that the command line writes. Nothing is run."""

import io
import tempfile
import zipfile
from pathlib import Path
from urllib.parse import quote

from starlette.responses import Response

from langgraph_multiverse import listing
from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.render.formats import file_stem


def fix_file(workspace: Workspace, id: str) -> Response:
    fix = listing.repair(workspace.reader, id)
    edits = [each.to_mapping() for each in fix.interventions]
    if workspace.withholder(workspace.run(fix.thread_id)).rewritten(edits) != edits:
        raise UsageError(
            "This fix holds a secret, which the console does not give out, and it would not work with a stand-in. "
            f"Write it with `multiverse export-fix {fix.id} --save fix.yaml`."
        )
    with tempfile.TemporaryDirectory() as folder:
        path = workspace.reader.save_fix(fix, Path(folder, "fix.yaml"))
        return _attachment(path.read_bytes(), path.name, "application/yaml")


def regression_test(workspace: Workspace, id: str, graph: str, verifier: str = "") -> Response:
    """The test and its record, in one archive, since neither is of use alone."""
    fix, archive = listing.repair(workspace.reader, id), io.BytesIO()
    name = f"test_repair_{file_stem(fix.id)}"
    reference = workspace.settings.reference_outputs if verifier.strip() else None
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
        path, judge = Path(folder, f"{name}.py"), verifier.strip() or None
        workspace.reader.export_test(fix, path, graph=graph.strip(), verifier=judge, reference_outputs=reference)
        for path in sorted(Path(folder).iterdir()):
            zipped.write(path, path.name)
    return _attachment(archive.getvalue(), f"{name}.zip", "application/zip")


def _attachment(content: bytes, name: str, media_type: str) -> Response:
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"}
    return Response(content, headers=headers, media_type=media_type)
