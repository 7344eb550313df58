"""What the lowest supported versions lack."""

from langgraph.graph.message import add_messages

try:
    from langgraph.channels.transcript import TranscriptChannel
except ImportError:  # LangGraph 1.2. Its graphs of that shape have a plain list.
    TranscriptChannel = add_messages
