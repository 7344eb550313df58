"""The private names of the LangSmith client that reading traces needs."""

from langsmith import Client


def has_credentials(client: Client) -> bool:
    return bool({name.lower() for name in client._headers} & {"x-api-key", "authorization", "x-service-key"})


async def close_resources(client: Client) -> None:
    """Close the connections behind `client.runs`, which belong to the event loop that is about to end."""
    await client._get_langsmith_api().close()
