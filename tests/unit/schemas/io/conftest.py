import pytest

from lexidet.schemas.io import retries


@pytest.fixture(autouse=True)
def skip_retry_delays(monkeypatch):
    monkeypatch.setattr(retries, "FILE_RETRY_DELAYS_SECONDS", (0, 0, 0))
