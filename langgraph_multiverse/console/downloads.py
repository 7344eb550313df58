"""A stored repair as the files that the command line writes. Nothing is run."""

import io
import tempfile
import zipfile
from pathlib import Path

from starlette.responses import Response

from langgraph_multiverse import listing
from langgraph_multiverse.console.web import attachment
from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.render.formats import file_stem


def fix_file(workspace: Workspace, id: str) -> Response:
    """The fix as YAML. One that holds a secret is refused."""
    fix = listing.repair(workspace.reader, id)
    edits = [each.to_mapping() for each in fix.interventions]
    if workspace.withholder(workspace.run(fix.thread_id)).rewritten(edits) != edits:
        raise UsageError(
            "This fix holds a secret, which the console does not give out, and it would not work with a stand-in. "
            f"Write it with `multiverse export-fix {fix.id} --save fix.yaml`."
        )
    with tempfile.TemporaryDirectory() as folder:
        path = workspace.reader.save_fix(fix, Path(folder, "fix.yaml"))
        return attachment(path.read_bytes(), path.name, "application/yaml")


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
    return attachment(archive.getvalue(), f"{name}.zip", "application/zip")
