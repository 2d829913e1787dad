"""Tests of locating an identity provider's OpenID configuration, and of validating its issuer and endpoint URLs."""

import json

import pytest

from fnplane_contracts.oidc import (
    MalformedConfiguration,
    ProviderConfiguration,
    UntrustedConfiguration,
    configuration_url,
)

ISSUER = "https://provider.invalid/lab"


def parse(document, **options):
    return ProviderConfiguration.parse(json.dumps(document).encode(), ISSUER, **options)


def test_configuration_is_under_the_issuers_path():
    assert configuration_url(ISSUER) == configuration_url(f"{ISSUER}/") == f"{ISSUER}/.well-known/openid-configuration"


def test_issuer_must_be_identical_unless_a_trailing_slash_is_ignored():
    with pytest.raises(UntrustedConfiguration, match="another issuer"):
        parse({"issuer": f"{ISSUER}/"})
    parse({"issuer": f"{ISSUER}/"}, ignore_trailing_slash=True)
    with pytest.raises(UntrustedConfiguration, match="another issuer"):
        parse({"issuer": f"{ISSUER}/more"}, ignore_trailing_slash=True)


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b"{}", b'{"issuer": 7}', b"[" * 100_000], ids=range(6))
def test_document_without_an_issuer_is_malformed(content):
    with pytest.raises(MalformedConfiguration, match=r"is not JSON|has no issuer"):
        ProviderConfiguration.parse(content, ISSUER)


@pytest.mark.parametrize("url", [None, 7, "", "/keys", "javascript:alert(1)", "https://a b", "https://a\n"])
def test_endpoint_must_be_an_http_url(url):
    with pytest.raises(MalformedConfiguration, match="no http or https URL as jwks_uri"):
        parse({"issuer": ISSUER, "jwks_uri": url}).endpoint("jwks_uri", allow_plaintext=True)


def test_plaintext_endpoint_must_be_local_or_allowed():
    configuration = parse({"issuer": ISSUER, "remote": "http://provider.invalid", "local": "http://127.0.0.1:1"})
    assert configuration.endpoint("local", allow_plaintext=False) == "http://127.0.0.1:1"
    assert configuration.endpoint("remote", allow_plaintext=True) == "http://provider.invalid"
    with pytest.raises(UntrustedConfiguration, match="plaintext URL as remote"):
        configuration.endpoint("remote", allow_plaintext=False)
