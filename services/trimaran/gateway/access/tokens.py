"""From a JWT to its caller. PyJWT does the checking."""

from typing import Any

import jwt

from trimaran.gateway.access.callers import Caller, unauthenticated
from trimaran.gateway.access.signing_keys import FetchedKeys, key_source
from trimaran.model.errors import unavailable
from trimaran.model.options import AccessOptions
from trimaran.wire.tasks import spawn

_CLOCK_SKEW_S = 30
_PROBLEMS = {
    jwt.ExpiredSignatureError: "it has expired; get a new one",
    jwt.ImmatureSignatureError: "it is not valid yet; check the clocks",
    jwt.InvalidAudienceError: "its `aud` is not this server's --jwt-audience",
    jwt.InvalidIssuerError: "its `iss` is not this server's --jwt-issuer",
    jwt.MissingRequiredClaimError: "it must have `exp`, `iss` and `aud`",
}


class JwtVerifier:
    def __init__(self, options: AccessOptions) -> None:
        """Raises ServingError."""
        self.keys = key_source(options)
        self._options = options

    async def start(self) -> None:
        if isinstance(self.keys, FetchedKeys):
            await self.keys.fetch()
            spawn(self.keys.follow())

    def verify(self, token: bytes) -> Caller:
        """Raises ServingError."""
        options = self._options
        try:
            claims = self._claims(token)
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            problem = next((text for kind, text in _PROBLEMS.items() if type(error) is kind), "it is malformed")
            raise unauthenticated(f"the JWT is refused: {problem}") from None
        tenant = _claim(claims, options.jwt_tenant_claim) or claims.get("sub")
        if type(tenant) not in (str, int) or not (tenant := str(tenant)) or not tenant.isprintable():
            raise unauthenticated(f"the JWT is refused: it needs `{options.jwt_tenant_claim}` or `sub`, as text")
        roles, patterns = _claim(claims, options.jwt_roles_claim), _claim(claims, options.jwt_models_claim)
        return Caller(
            claims.get("sub") or tenant,
            tenant,
            _words(roles),
            ["*"] if patterns is None else _words(patterns),
            expires_s=int(claims["exp"]) + _CLOCK_SKEW_S,
        )

    def _claims(self, token: bytes) -> dict[str, Any]:
        header, keys = jwt.get_unverified_header(token), self.keys.current()
        for key in keys:
            if header.get("alg") in key.algorithms and (key.id is None or header.get("kid", key.id) == key.id):
                try:
                    return jwt.decode(
                        token,
                        key.key,
                        key.algorithms,
                        options={"require": ["exp", "iss", "aud"]},
                        audience=self._options.jwt_audience,
                        issuer=[self._options.jwt_issuer],
                        leeway=_CLOCK_SKEW_S,
                    )
                except jwt.InvalidSignatureError:
                    continue
        if isinstance(self.keys, FetchedKeys):
            self.keys.refresh_soon()
        if not keys:
            raise unavailable("the server has not yet fetched the keys that sign JWTs; try again shortly")
        raise unauthenticated("the JWT is refused: it is not signed by a key that this server trusts")


def _claim(claims: Any, name: str) -> Any:
    """A name that is no claim itself may be a path, such as realm_access.roles."""
    if name in claims:
        return claims[name]
    for step in name.split("."):
        claims = claims.get(step) if isinstance(claims, dict) else None
    return claims


def _words(claim: Any) -> list[str]:
    if isinstance(claim, str):
        return claim.split()
    return [each for each in claim if isinstance(each, str)] if isinstance(claim, list) else []
