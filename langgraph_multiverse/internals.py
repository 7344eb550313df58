"""Every private LangGraph name that this package needs."""

from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.checkpoint.serde.types import _Transcript as Transcript
from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite

__all__ = ["DeltaSnapshot", "Transcript", "TranscriptEntry", "TranscriptRef", "TranscriptWrite"]
