"""LangSmith: links to traces, comparisons of stored runs, datasets and evaluators.

`links`, `publishing`, `datasets` and `evaluators` have one of those each. Beneath them, `service` wraps the client,
`spans` turns steps into LangSmith's runs, and `lineup` chooses the columns of a comparison.
"""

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
