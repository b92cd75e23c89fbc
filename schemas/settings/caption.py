"""The `caption` settings section."""

import re
import shlex
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from ..concepts import StringTuple
from ..errors import LexidetError
from .section import Pixels, Precision, SettingsSection

API_KEY_VARIABLE = "VLLM_API_KEY"  # not a setting, because settings are stored in the run directory
RESERVED_VLLM_OPTIONS = ("--api-key", "--hf-token", "--host", "--port", "--uds", "--served-model-name")


class CaptionSettings(SettingsSection):
    """Caption generation and post-processing. See [Captions](captions.md)."""

    # These do not affect generation. The last two are in the fingerprint of the `postprocess_captions` step.
    not_fingerprinted = {
        *("enabled", "batch_size", "servers", "concurrency", "timeout_seconds", "retries", "vllm", "vllm_args"),
        *("remove_speculation", "similarity"),
    }
    enabled: bool = True
    """Generate captions. If disabled, the tars use an image's first source caption, if it has one."""
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    """Vision-language model. With `caption.servers`, the model name that the servers list."""
    prompt: str = "Describe this image in detail: the objects, their colours and their positions."
    """Instruction that is sent with each image."""
    max_tokens: PositiveInt = 128
    """Maximum caption length in tokens. The default suits a CPU; a large model needs about 384 to finish."""
    image_size: Pixels = 512
    """Maximum side in pixels of the image that the model receives."""
    min_words: NonNegativeInt = 30
    """A caption with fewer words is generated again. The effective limit is at most a quarter of `max_tokens`."""
    attempts: Annotated[int, Field(ge=1, le=10)] = 3
    """Maximum number of generation attempts for each image."""
    use_existing: bool = False
    """Use an image's longest source text as its caption if it has at least `min_words` words."""
    remove_speculation: bool = True
    """Remove clauses and sentences with hedges, such as "probably", from generated captions."""
    similarity: bool = True
    """Store the cosine similarity of each caption and its image under `embed.model`."""
    batch_size: PositiveInt = 16
    """Images in a batch. Not used with a server."""
    precision: Precision = "auto"
    """`fp32`, or `auto` for bf16 or fp16 where the hardware supports it natively. Not used with a server."""
    servers: StringTuple = ()
    """Addresses of OpenAI-compatible servers."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 32
    """Maximum number of concurrent requests to each server."""
    timeout_seconds: PositiveFloat = 300
    """Timeout of one request, including its time in the server's queue."""
    retries: NonNegativeInt = 6
    """Maximum number of retries of one request. Six backoff delays total about 40 s."""
    vllm: str | None = None
    """Python environment with `bin/vllm`, from which the run starts a server."""
    vllm_args: str = ""
    """Additional options for `vllm serve`, as one string."""

    @property
    def model_name(self) -> str:
        """`model` without its pinned revision, which is the name that a server lists."""
        return re.sub(r"@[0-9a-f]{16,}$", "", self.model)

    # The validators raise `LexidetError`, because pydantic's error would quote the value, which may contain an API key.
    @field_validator("servers")
    @classmethod
    def _normalize_servers(cls, servers: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(_normalize_base_url(url) for text in servers for url in text.replace(",", " ").split())
        )

    @field_validator("vllm_args", mode="before")
    @classmethod
    def _validate_vllm_args(cls, args: Any) -> str:
        try:
            arguments = list(map(str, args)) if isinstance(args, list) else shlex.split(str(args or ""))
        except ValueError as error:
            raise LexidetError(f"setting caption.vllm_args: {error}") from None
        for option in (argument.partition("=")[0].replace("_", "-") for argument in arguments):
            # vLLM accepts a prefix of an option's name.
            if len(option) > 2 and any(reserved.startswith(option) for reserved in RESERVED_VLLM_OPTIONS):
                raise LexidetError(
                    f"setting caption.vllm_args may not contain {option}: Lexidet sets the address and the model "
                    f"name, and keys belong in the environment, as {API_KEY_VARIABLE} or HF_TOKEN"
                )
        return shlex.join(arguments)

    @model_validator(mode="after")
    def _validate_single_backend(self) -> Self:
        if self.servers and self.vllm:
            raise LexidetError("caption.servers and caption.vllm are both set; set one of them to null")
        return self


def _normalize_base_url(text: str) -> str:
    """Return `http://gpu1:8000/v1` for `gpu1:8000`, `http://gpu1:8000/v1/` or `gpu1:8000/v1/chat/completions`."""
    if not set("@?#").isdisjoint(text):
        raise LexidetError(f"setting caption.servers takes no user, password or query; put a key in {API_KEY_VARIABLE}")
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("expected http://HOST:PORT")
    except ValueError as error:
        raise LexidetError(f"setting caption.servers = {text!r}: {error}") from None
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/chat/completions') or '/v1'}"
