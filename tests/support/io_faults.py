"""Injecting `OSError`s into file operations."""

import os


def fail_first_calls(function, error_code, failure_count):
    """Return a wrapper of `function` whose first `failure_count` calls raise `error_code`."""
    errors = [OSError(error_code, os.strerror(error_code))] * failure_count

    def call(*arguments):
        if errors:
            raise errors.pop()
        return function(*arguments)

    return call
