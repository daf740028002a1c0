"""Says what went wrong with a store. Its own messages quote signed addresses and headers, so none is repeated."""

import re

_CREDENTIAL_SETTINGS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, the profile or the role",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS or the attached service account",
    "as": "AZURE_STORAGE_ACCOUNT and AZURE_STORAGE_KEY, or the identity",
}
_CHECK_CREDENTIALS = "check {settings}, or the entry in TRITON_CLOUD_CREDENTIAL_PATH"
_REFUSAL = r"status code: 40[13]|InvalidToken|ExpiredToken"
_BUSY = "the store is failing or busy; try again later"
_SLOW = "the store does not answer in time; check the address and the network"
_UNREACHABLE = "the store cannot be reached; check the address and the network"
_FAULTS = (  # the first that matches
    (r"TokenRequest|token request|Error getting token", f"no token could be had; {_CHECK_CREDENTIALS}"),
    (
        r"NoSuchBucket|ContainerNotFound|status code: 404",
        "there is no bucket or container of that name; check the address",
    ),
    (
        r"without LOCATION|PermanentRedirect|AuthorizationHeaderMalformed",
        "the bucket is in another region; set AWS_REGION",
    ),
    (r"InvalidHeaderValue", f"a credential has a line break or a control character in it; {_CHECK_CREDENTIALS}"),
    (r"RequestTimeTooSkewed", "this machine's clock is too far from the store's; set it"),
    (_REFUSAL, f"access was refused; {_CHECK_CREDENTIALS}, and that it may list and read objects"),
    (r"[Cc]ertificate", "its TLS certificate is not trusted; name its authority in AWS_CA_BUNDLE or SSL_CERT_FILE"),
    (r"status code: (5\d\d|429)", _BUSY),
    (r"status code: \d+", "the store refused the request; check the address, and whether it needs https://"),
    (r"[Tt]imed ?[Oo]ut", _SLOW),
    (r"sending request|HTTP error", _UNREACHABLE),
)


def is_refusal(error: BaseException) -> bool:
    return bool(re.search(_REFUSAL, str(error)))


def is_transient(message: str) -> bool:
    """Whether a fault that `explain` has worded may end with nothing done about it."""
    return message.endswith((_BUSY, _SLOW, _UNREACHABLE))


def explain(error: BaseException, scheme: str) -> str:
    text = str(error)
    fallback = f"the store's answer or its settings make no sense; check the address, and {_CHECK_CREDENTIALS}"
    advice = next((advice for pattern, advice in _FAULTS if re.search(pattern, text)), fallback)
    code = re.search(r"<Code>([A-Za-z]{1,60})</Code>", text) or re.search(r"status code: (\d{3})", text)
    return (f"{code[1]}: " if code else "") + advice.format(settings=_CREDENTIAL_SETTINGS[scheme])
