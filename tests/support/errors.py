"""How a command that fails must say so."""

import re

from support.processes import Result


def error_line(result: Result) -> str:
    """The message of the only error line, which ends the log of a command without a result."""
    errors: list[str] = re.findall(r"^(?:\[.*?\] )?error: (.+)$", result.stderr, re.MULTILINE)
    assert len(errors) == 1, result.stderr
    assert result.stderr.endswith(errors[0] + "\n"), result.stderr
    assert result.stdout == ""
    return errors[0]
