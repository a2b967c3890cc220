"""Maps exceptions to OpenAI's error format."""

import json
import logging

from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from counterview.core.errors import CounterviewError, UpstreamServiceError

CLIENT_CLOSED_REQUEST = 499  # appears only in the metrics


class ApiError(Exception):
    def __init__(self, status_code: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code
        client_error_type = "rate_limit_error" if status_code == 429 else "invalid_request_error"
        error_type = "server_error" if status_code >= 500 else client_error_type
        self.body = {"error": {"message": message, "type": error_type, "param": None, "code": code}}

    def to_response(self) -> Response:
        headers = {429: {"Retry-After": "1"}, 408: {"Connection": "close"}}.get(self.status_code)
        return Response(json.dumps(self.body), self.status_code, headers, "application/json")


def to_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case UpstreamServiceError():
            return ApiError(502, str(error))
        case CounterviewError():
            return ApiError(400, str(error))
        case ClientDisconnect():
            return ApiError(CLIENT_CLOSED_REQUEST, "the client disconnected")
    logging.getLogger(__name__).error("A request failed", exc_info=error)
    return ApiError(500, "internal server error; see the server log")
