"""LangSmith: links to traces, comparisons of stored runs, datasets and evaluators."""

from .datasets import add_example, validate_on_dataset
from .evaluators import as_verifier
from .links import trace_url
from .publishing import Comparison, PublishedExperiment, publish_comparison
from .service import LangSmithError

__all__ = [
    "Comparison",
    "LangSmithError",
    "PublishedExperiment",
    "add_example",
    "as_verifier",
    "publish_comparison",
    "trace_url",
    "validate_on_dataset",
]
