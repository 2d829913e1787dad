"""How agents and workers log in to NATS: with a token that the server passes to `icms`, by its auth callout."""

import base64
import json
import os
from dataclasses import dataclass
from typing import Any

import nkeys

CALLOUT_SUBJECT = "$SYS.REQ.USER.AUTH"
ACCOUNT = "FNPLANE"
AGENT, WORKER = "agent:", "worker:"
"""What comes before the token, to say whose it is."""
WORKER_AUDIENCE = "nvcf-nats"


@dataclass(frozen=True)
class Login:
    name: str
    publish: list[str]
    subscribe: list[str]
    seconds: int | None = None


@dataclass(frozen=True)
class Callout:
    """A server's question. It needs no verifying: NATS lets no client publish on its subject."""

    server_id: str
    user_key: str
    token: str
    now: int
    """The server's time. It judges a login's expiry by its own clock, whatever ours says."""

    @classmethod
    def parse(cls, data: bytes) -> "Callout":
        claims = json.loads(base64.urlsafe_b64decode(data.split(b".")[1] + b"=="))
        asked = claims["nats"]
        token = asked["connect_opts"].get("auth_token", "")
        return cls(asked["server_id"]["id"], asked["user_nkey"], token, claims["iat"])


def new_seed() -> str:
    return str(nkeys.encode_seed(os.urandom(32), nkeys.PREFIX_BYTE_ACCOUNT).decode())


class Signer:
    """Answers callouts, with the key whose public half the server is configured to trust."""

    def __init__(self, seed: str) -> None:
        try:
            self._key = nkeys.from_seed(bytearray(seed.encode()))
            self.public_key: str = self._key.public_key.decode()
        except (nkeys.NkeysError, ValueError) as error:
            raise ValueError("must be the seed of a NATS account key") from error

    def admit(self, callout: Callout, login: Login) -> bytes:
        def only(subjects: list[str]) -> dict[str, list[str]]:
            return {"allow": subjects} if subjects else {"deny": [">"]}  # An empty list would allow everything.

        rights: dict[str, Any] = {"type": "user", "pub": only(login.publish), "sub": only(login.subscribe)}
        rights |= {"subs": -1, "data": -1, "payload": -1}  # Left out, these limits would be zero.
        expiry = {"exp": callout.now + login.seconds} if login.seconds else {}
        user = self._token(callout, ACCOUNT, rights, name=login.name, **expiry)
        return self._response(callout, jwt=user.decode())

    def refuse(self, callout: Callout, reason: str) -> bytes:
        return self._response(callout, error=reason)

    def _response(self, callout: Callout, **outcome: str) -> bytes:
        return self._token(callout, callout.server_id, {"type": "authorization_response", **outcome})

    def _token(self, callout: Callout, audience: str, nats: dict[str, Any], **more: Any) -> bytes:
        """NATS signs with an algorithm of its own naming, which no JOSE library writes."""
        claims = {"iss": self.public_key, "sub": callout.user_key, "aud": audience, "iat": callout.now, **more}
        parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, claims | {"nats": nats | {"version": 2}})
        signed = b".".join(_base64url(json.dumps(part).encode()) for part in parts)
        return signed + b"." + _base64url(self._key.sign(signed))


def _base64url(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")
