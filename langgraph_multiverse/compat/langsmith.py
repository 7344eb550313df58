"""The private names of the LangSmith client."""

from typing import Any

from langsmith import Client
from langsmith.schemas import ExampleCreate

REFERENCE_FIELD = "reference_outputs" if "reference_outputs" in ExampleCreate.model_fields else "outputs"
"""What a new example's reference is called. An earlier client drops the later name in silence."""


def has_credentials(client: Client) -> bool:
    """Whether the client would send any key or token with its requests."""
    return bool({name.lower() for name in client._headers} & {"x-api-key", "authorization", "x-service-key"})


async def close_resources(client: Client) -> None:
    """Close the connections behind `client.runs`, which belong to the event loop that is about to end."""
    await client._get_langsmith_api().close()


def masked(client: Client, inputs: dict[str, Any], outputs: dict[str, Any] | None) -> tuple[Any, Any]:
    """Inputs and outputs as `hide_inputs`, `hide_outputs` and an anonymizer leave them.

    The client itself applies those only to runs.
    """
    return client._hide_run_inputs(inputs), outputs and client._hide_run_outputs(outputs)


def masked_error(client: Client, error: str) -> str:
    """An error's text as it may be uploaded: anonymized, or only its class where inputs or outputs are hidden.

    An error quotes inputs and outputs, but the client does not hide it with them.
    """
    if client._hide_inputs or client._hide_outputs:
        kind = error.partition(":")[0]
        return kind if kind.isidentifier() else "Error"
    # Some releases of the client do this themselves, and some do not.
    return str(client._anonymizer({"error": error}).get("error", "Error")) if client._anonymizer else error
