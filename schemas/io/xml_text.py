"""Text that is safe to write into XML."""

import re

# XML 1.0 cannot hold most of these even as character references, and parsers normalize the rest.
CONTROL_CHARACTERS = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def escape_control_characters(text: str) -> str:
    r"""Spell each control character as a backslash escape, such as `\x07`, so that distinct names stay distinct."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
