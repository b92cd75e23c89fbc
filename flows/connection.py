"""The health check of the Prefect server."""

from prefect import get_client

from ..schemas.errors import LexidetError, summarize_error


def connect_to_prefect() -> None:
    """Raise unless the server at `PREFECT_API_URL` is healthy."""
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise LexidetError(f"cannot connect to Prefect at {client.api_url}: {summarize_error(error)}")
