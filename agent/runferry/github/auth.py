"""Proving to GitHub that this daemon is the App."""

import hashlib
from pathlib import Path

import jwt
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from runferry.errors import InputError


def load_app_key(path: Path) -> RSAPrivateKey:
    try:
        key = load_pem_private_key(path.read_bytes(), password=None)
    except OSError as error:
        raise InputError(f"github.private_key_file: cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, RSAPrivateKey):
        raise InputError(f"github.private_key_file: {path} is not the .pem file from the App's settings page")
    return key


def derive_key(key: RSAPrivateKey) -> bytes:
    """32 bytes that only the holder of the App's key can know, for what the daemon stores encrypted."""
    return hashlib.sha256(f"runferry record {key.private_numbers().d:x}".encode()).digest()


def app_token(app_id: int, key: RSAPrivateKey, now: float) -> str:
    """Dated a minute back, and expiring well within GitHub's ten minutes, in case the clocks differ."""
    claims = {"iss": str(app_id), "iat": int(now) - 60, "exp": int(now) + 480}
    return jwt.encode(claims, key, algorithm="RS256")
