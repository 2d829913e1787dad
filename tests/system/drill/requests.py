"""The HTTP client of the fault-injection test.

It never resends a request. It reports a broken connection or a timeout as a special status code, not an exception.
"""

import json
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple

from tests.system.drill.history import CONNECTION_BROKEN, NO_RESPONSE

CONNECT_SECONDS, TIMEOUT_SECONDS = 1, 90


class Reply(NamedTuple):
    status: int
    text: str
    began: float
    ended: float
    via: str
    headers: dict[str, str]

    @property
    def json(self):
        return json.loads(self.text)


def send_request(parts, method, path, headers=None, body=None, *, timeout=TIMEOUT_SECONDS):
    """Try each of the servers in `parts` in order, and send a request to the first that accepts a connection.

    This imitates a load balancer.
    """
    began = time.monotonic()
    for part in parts:
        with closing(HTTPConnection(*part.address, timeout=CONNECT_SECONDS)) as connection:
            try:
                connection.connect()
            except OSError:
                continue
            connection.sock.settimeout(timeout)
            status, text, response_headers = _exchange(connection, method, path, headers or {}, body)
            return Reply(status, text, began, time.monotonic(), part.name, response_headers)
    return Reply(CONNECTION_BROKEN, "No part accepted a connection.", began, time.monotonic(), "", {})


def _exchange(connection, method, path, headers, body):
    try:
        connection.request(method, path, body and json.dumps(body), headers | {"content-type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode(), {name.lower(): it for name, it in response.getheaders()}
    except TimeoutError:
        return NO_RESPONSE, "", {}
    except (OSError, HTTPException) as error:
        return CONNECTION_BROKEN, repr(error), {}
