"""Authenticates agents and workers when they connect to NATS.

NATS delegates the decision in an "auth callout": it sends the connecting client's token to the `icms` service, which
replies with a signed acceptance or refusal.
"""

import base64
import json
import os
from dataclasses import dataclass
from typing import Any

import nkeys

CALLOUT_SUBJECT = "$SYS.REQ.USER.AUTH"
ACCOUNT = "FNPLANE"
AGENT, WORKER = "agent:", "worker:"
"""The prefixes that say whether a NATS auth token belongs to an agent or to a worker."""
WORKER_AUDIENCE = "nvcf-nats"


@dataclass(frozen=True)
class BusPermissions:
    """The name of a NATS client, the subjects that it may use, and optionally how long it may stay connected."""

    name: str
    publish: list[str]
    subscribe: list[str]
    seconds: int | None = None


@dataclass(frozen=True)
class CalloutRequest:
    """A NATS server's request to authenticate a connecting client (an auth callout).

    The request is signed, but fnplane does not verify the signature. NATS lets no client publish on the subject that
    these requests arrive on, so only the server can have sent one.
    """

    server_id: str
    user_key: str
    token: str
    now: int
    """The NATS server's time in Unix seconds. The server checks expiry by its own clock, not by this process's."""

    @classmethod
    def parse(cls, data: bytes) -> "CalloutRequest":
        claims = json.loads(base64.urlsafe_b64decode(data.split(b".")[1] + b"=="))
        nats_claims = claims["nats"]
        token = nats_claims["connect_opts"].get("auth_token", "")
        return cls(nats_claims["server_id"]["id"], nats_claims["user_nkey"], token, claims["iat"])


def new_seed() -> str:
    """Generate a new private key for a NATS account, in the text form that NATS calls a seed."""
    return str(nkeys.encode_seed(os.urandom(32), nkeys.PREFIX_BYTE_ACCOUNT).decode())


class CalloutSigner:
    """Signs the responses to a NATS server's requests to authenticate a client (auth callouts).

    The server is configured with this signer's public key, and accepts only responses that the key verifies.
    """

    def __init__(self, seed: str) -> None:
        try:
            self._key = nkeys.from_seed(bytearray(seed.encode()))
            self.public_key: str = self._key.public_key.decode()
        except (nkeys.NkeysError, ValueError) as error:
            raise ValueError("must be the seed of a NATS account key") from error

    def admit(self, callout: CalloutRequest, permissions: BusPermissions) -> bytes:
        """Return a signed response that accepts the client with the given permissions."""

        def allow_only(subjects: list[str]) -> dict[str, list[str]]:
            return {"allow": subjects} if subjects else {"deny": [">"]}  # An empty list would allow everything.

        nats_claims: dict[str, Any] = {
            "type": "user",
            "pub": allow_only(permissions.publish),
            "sub": allow_only(permissions.subscribe),
        }
        nats_claims |= {"subs": -1, "data": -1, "payload": -1}  # If omitted, these limits would be zero.
        expiry = {"exp": callout.now + permissions.seconds} if permissions.seconds else {}
        user = self._sign_jwt(callout, ACCOUNT, nats_claims, name=permissions.name, **expiry)
        return self._response(callout, jwt=user.decode())

    def refuse(self, callout: CalloutRequest, reason: str) -> bytes:
        """Return a signed response that rejects the client."""
        return self._response(callout, error=reason)

    def _response(self, callout: CalloutRequest, **outcome: str) -> bytes:
        return self._sign_jwt(callout, callout.server_id, {"type": "authorization_response", **outcome})

    def _sign_jwt(self, callout: CalloutRequest, audience: str, nats: dict[str, Any], **extra_claims: Any) -> bytes:
        """Build and sign a NATS JWT by hand, because no JOSE library writes the algorithm name `ed25519-nkey`."""
        claims = {"iss": self.public_key, "sub": callout.user_key, "aud": audience, "iat": callout.now, **extra_claims}
        parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, claims | {"nats": nats | {"version": 2}})
        signed = b".".join(_base64url(json.dumps(part).encode()) for part in parts)
        return signed + b"." + _base64url(self._key.sign(signed))


def _base64url(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")
