"""Gives a grpcio server a certificate that may be replaced."""

import grpc

from trimaran.wire.security.tls import Identity
from trimaran.wire.security.watched import Watched


def grpcio_credentials(identity: Watched[Identity]) -> grpc.ServerCredentials:
    served = identity.current()

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(served.key, served.chain)], served.authority)

    def if_changed() -> grpc.ServerCertificateConfiguration | None:
        nonlocal served
        previous, served = served, identity.current()
        return None if served is previous else configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), if_changed, served.authority is not None)  # type: ignore[arg-type]
