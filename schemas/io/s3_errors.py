"""Classifying the exceptions of boto3, which is imported only when a bucket is used."""

RETRYABLE_CODES = ("SlowDown", "RequestTimeout", "InternalError", "ConditionalRequestConflict", "BadDigest")
RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)


def list_client_exceptions() -> tuple[type[Exception], ...]:
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.parsers import ResponseParserError
    from urllib3.exceptions import HTTPError

    return Boto3Error, BotoCoreError, ClientError, ResponseParserError, HTTPError


def get_error_response(error: BaseException) -> tuple[str | None, int | None]:
    """Return the server's error code and HTTP status, if it replied."""
    from boto3.exceptions import S3UploadFailedError
    from botocore.exceptions import ClientError

    cause = error.__context__ if isinstance(error, S3UploadFailedError) else error
    if not isinstance(cause, ClientError):
        return None, None
    return cause.response.get("Error", {}).get("Code"), cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode")


def is_retryable_error(error: Exception) -> bool:
    """Return whether `error` is throttling, a server or connection failure, or a truncated or corrupt response."""
    from botocore import exceptions
    from botocore.parsers import ResponseParserError
    from urllib3.exceptions import HTTPError

    transport_errors = (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        exceptions.FlexibleChecksumError,
        ResponseParserError,
        HTTPError,
    )
    code, status = get_error_response(error)
    return isinstance(error, transport_errors) or code in RETRYABLE_CODES or status in RETRYABLE_STATUSES
