"""`Refusal`: how any part of the server turns a request down."""


class Refusal(Exception):
    """An error for the client to read. Its message is the server's own, and never holds a path.

    OpenAI's routes also report `param`, the field at fault, and `code`, a word that programs test.
    """

    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def bare(self) -> "Refusal":
        """A copy with no traceback, whose frames would keep the request's body in memory."""
        return Refusal(str(self), self.status, param=self.param, code=self.code)
