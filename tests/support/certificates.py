"""TLS for servers on loopback."""

import datetime
import ipaddress
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def server_tls(folder, key_identifiers=True):
    """A server's context for 127.0.0.1. Its CA is written to `folder/ca.pem`."""
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    now, hour = datetime.datetime.now(datetime.UTC), datetime.timedelta(hours=1)

    def certificate(subject, *extensions):
        names = map(x509.Name.from_rfc4514_string, ("CN=ca", subject))
        builder = x509.CertificateBuilder(*names, key.public_key(), len(subject), now - hour, now + hour)
        if key_identifiers:
            extensions += (
                x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
                x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()),
            )
        for extension in extensions:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(key, hashes.SHA256()).public_bytes(pem)

    signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    (folder / "ca.pem").write_bytes(
        certificate("CN=ca", x509.BasicConstraints(True, None), signs_certificates)
    )
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "server.pem").write_bytes(certificate("CN=server", address) + secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    return context
