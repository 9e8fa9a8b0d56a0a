"""Describes why a request fails, in terms that each API writes in its own form."""


class ApiError(Exception):
    """`field` names the part of the client's request that is wrong. `code` is OpenAI's, if it has one."""

    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.field = field
        self.code = code
