"""`Refusal`: how any part of the server turns a request down."""


class Refusal(Exception):
    """An error for the client to read. Its message is the server's own, and never holds a path."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
