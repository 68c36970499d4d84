"""Users' text, made safe to print."""

import re

COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
# Control characters but tab and newline, those that reverse the writing direction, and halves of surrogate pairs.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Drop colour codes, as a compiler's messages have them, and spell out whatever else a terminal would obey."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], COLOUR_CODE.sub("", text))
