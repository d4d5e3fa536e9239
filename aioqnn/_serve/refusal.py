"""`Refusal`, the exception that any part of the server raises to send an HTTP error."""


class Refusal(Exception):
    """An exception that is sent to the client as an HTTP error, with a message and a status.

    The message is written by the server, and never holds a file's path. OpenAI's routes also report
    `param`, the request's field at fault, and `code`, a word that programs test.
    """

    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def bare(self) -> "Refusal":
        """Return a copy of this error without its traceback, which keeps the request in memory."""
        return Refusal(str(self), self.status, param=self.param, code=self.code)
