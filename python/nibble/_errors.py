"""How the client reports trouble."""

import logging

log = logging.getLogger("nibble")


class Error(Exception):
    """A call has failed. `code` is the name of a gRPC status, such as "NOT_FOUND"."""

    def __init__(self, message: str, code: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.code = code
