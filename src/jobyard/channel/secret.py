"""One self-signed key and certificate, which both sides hold and which alone they trust."""

from __future__ import annotations

import os
import ssl
import sys
from typing import IO

from jobyard.model.errors import JobyardError


def make_secret() -> str:
    from datetime import datetime

    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ImportError as error:
        raise JobyardError(f"cannot make a key: {error}", "Install 'cryptography'.") from None

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "jobyard")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        # Valid whatever a node's clock says. It ends when the contact file is removed.
        .not_valid_before(datetime(1970, 1, 1))
        .not_valid_after(datetime(9999, 12, 31))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return (private + certificate.public_bytes(pem)).decode()


def tls_context(secret: str, *, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # the key is the identity, on whichever host
    context.verify_mode = ssl.CERT_REQUIRED
    if server:
        context.num_tickets = 0
    file, path = _private_file()  # `ssl` takes keys only from files
    with file:
        file.write(secret.encode())
        file.flush()
        try:
            context.load_cert_chain(path)
            context.load_verify_locations(path)
        except ssl.SSLError:
            raise JobyardError("the secret in the contact file is damaged") from None
    return context


def _private_file() -> tuple[IO[bytes], str]:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("secret")
        return open(descriptor, "wb"), f"/proc/self/fd/{descriptor}"
    import tempfile

    file = tempfile.NamedTemporaryFile()  # noqa: SIM115
    return file, file.name
