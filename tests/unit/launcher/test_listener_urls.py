"""Tests of the URLs that a server prints for its ports."""

import socket

from fnplane_launcher.network import ListenSettings


def test_grpc_url_is_https_when_only_the_grpc_port_has_tls_whatever_its_number(tmp_path):
    (pem := tmp_path / "tls.pem").touch()
    settings = ListenSettings(tls_cert=pem, tls_key=pem, tls_grpc_only=True, grpc_port=0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert settings.url_of(listener, grpc=True) == f"https://localhost:{port}"
        assert settings.url_of(listener) == f"http://localhost:{port}"
