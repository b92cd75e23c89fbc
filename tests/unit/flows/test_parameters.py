import pytest

import lexidet
from lexidet.flows.parameters import require_permitted_changes
from lexidet.schemas.settings import Settings


@pytest.mark.parametrize(
    "changes",
    [
        {"caption.vllm": "/other"},
        {"caption.vllm-args": "--trust-remote-code"},
        {"caption.model": "other/model"},
        {"caption.vllm": None, "caption.servers": "127.0.0.1:1"},
        {"ray.address": "127.0.0.1:1"},
    ],
)
def test_a_flow_run_cannot_choose_a_program_or_a_server(changes):
    saved_settings = Settings().apply_overrides({"caption.vllm": "/opt/vllm"})
    require_permitted_changes(saved_settings, {"label.threshold": 0.5, "caption.vllm": "/opt/vllm"})
    require_permitted_changes(saved_settings, {"caption.vllm": None})
    with pytest.raises(lexidet.LexidetError, match="a flow run may not set"):
        require_permitted_changes(saved_settings, changes)
