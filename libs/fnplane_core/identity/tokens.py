"""Signing and verifying JSON Web Tokens. `verify` is the only way in which any token is believed."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from joserfc import jws, jwt
from joserfc.errors import BadSignatureError, ExpiredTokenError, InvalidKeyIdError, InvalidKeyTypeError, JoseError
from joserfc.jwk import ECKey, KeySet

from fnplane_core.errors import Unauthenticated

ISSUER = "http://api.nvcf.svc.cluster.local"
"""The `iss` of our access tokens. It is a name, as in NVCF, and is never fetched."""
AUDIENCE = "s:api"
NOTARY = "http://notary.nvcf.svc.cluster.local:8080"
"""The `iss` of assertions: the same keys sign them, but they are not access tokens."""

_ALGORITHMS = ["ES256", "ES384", "ES512", "RS256", "RS384", "RS512"]
_CLOCK_SKEW_SECONDS = 30

Claims = dict[str, Any]


class UnknownSigner(Unauthenticated):
    """None of the keys has signed the token."""


def new_signing_key() -> ECKey:
    return ECKey.generate_key("P-256", {"use": "sig", "alg": "ES256"}, auto_kid=True)


def sign(key: ECKey, claims: Mapping[str, Any], *, lifetime: int, now: float | None = None) -> str:
    issued = int(time.time() if now is None else now)
    stamps = {"iat": issued, "nbf": issued, "exp": issued + lifetime, "jti": str(uuid4())}
    return jwt.encode({"alg": "ES256", "kid": key.kid}, stamps | dict(claims), key)


@dataclass(frozen=True)
class Unverified:
    """What a token says of itself: enough to find the keys to verify it with, and good for nothing else."""

    issuer: str
    key_id: str
    audiences: Sequence[str]

    @classmethod
    def of(cls, token: str) -> "Unverified":
        try:
            signed = jws.extract_compact(token.encode())
            claims = json.loads(signed.payload)
            audience = claims.get("aud", [])
            audiences = [str(each) for each in (audience if isinstance(audience, list) else [audience])]
            return cls(str(claims.get("iss")), str(signed.headers().get("kid", "")), audiences)
        except (JoseError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise Unauthenticated("The credential is neither an API key nor a well-formed token.") from error


def verify(token: str, keys: KeySet, *, issuer: str, audience: str) -> Claims:
    """Return a token's claims, or raise `Unauthenticated`.

    A token may have been issued at a time that is still to come here, since a clock has stepped or two disagree. That
    is no reason to refuse it. Its `nbf` counts only if the issuer has put it later than `iat`, on purpose.
    """
    rules = jwt.JWTClaimsRegistry(
        leeway=_CLOCK_SKEW_SECONDS,
        iss={"essential": True, "value": issuer},
        aud={"essential": True, "value": audience},
        sub={"essential": True},
        exp={"essential": True},
    )
    try:
        claims = jwt.decode(token, keys, _ALGORITHMS).claims
        is_postdated = "nbf" in claims and claims["nbf"] > claims.get("iat", 0)
        ignored = ("iat",) if is_postdated else ("iat", "nbf")
        rules.validate({name: value for name, value in claims.items() if name not in ignored})
        if claims["exp"] <= time.time():  # The leeway is only for `nbf`.
            raise ExpiredTokenError("exp")
    except ExpiredTokenError as error:
        raise Unauthenticated("The token has expired.") from error
    except JoseError as error:
        claim = f" ({error.claim})" if hasattr(error, "claim") else ""
        foreign = isinstance(error, InvalidKeyIdError | InvalidKeyTypeError | BadSignatureError)
        refusal = UnknownSigner if foreign else Unauthenticated
        raise refusal(f"The token is not valid: {error.error.replace('_', ' ')}{claim}.") from error
    except (ValueError, TypeError) as error:
        raise Unauthenticated("The token is malformed.") from error
    return claims


def parse_key_set(document: str | bytes) -> KeySet:
    """Raises ValueError unless this is a JWKS with at least one key."""
    try:
        return KeySet.import_key_set(json.loads(document))
    except (JoseError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError("must be a JSON Web Key Set with at least one key") from error
