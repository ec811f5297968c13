"""A refusal, in the shape that the client of its route expects."""

from starlette.responses import JSONResponse, Response

# Each status has its `type` for OpenAI's clients, and its `error_code` for MLflow's.
_KINDS = {
    401: ("authentication_error", "UNAUTHENTICATED"),
    429: ("rate_limit_error", "RESOURCE_EXHAUSTED"),
    500: ("server_error", "INTERNAL_ERROR"),
    503: ("server_error", "TEMPORARILY_UNAVAILABLE"),
}
_OTHER_KIND = ("invalid_request_error", "BAD_REQUEST")
_HEADERS = {
    401: {"www-authenticate": 'Basic realm="Tessera", charset="UTF-8"'},
    429: {"retry-after": "1"},
    503: {"retry-after": "5"},
}


class RefusalError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        """`param` is the field that is at fault, and `code` OpenAI's name for the fault."""
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def response(self, path: str) -> Response:
        kind, mlflow_code = _KINDS.get(self.status, _OTHER_KIND)
        message = str(self).encode(errors="replace").decode()  # It may quote invalid text.
        error = {"message": message, "type": kind, "param": self.param, "code": self.code}
        for_mlflow = {"error_code": mlflow_code, "message": message}
        body = for_mlflow if path == "/invocations" else {"error": error}
        return JSONResponse(body, self.status, _HEADERS.get(self.status))
