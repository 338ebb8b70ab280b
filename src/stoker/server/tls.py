"""Loads the server's certificate and private key."""

import json
import ssl
from pathlib import Path
from typing import NoReturn

from stoker.errors import RequestError

_MISMATCHES = ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")  # The latter is for a key of another algorithm.


def load_tls(cert: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """Without `key`, the certificate's file must hold the key. An error's `param` names the file at fault."""
    if cert is None:
        if key:
            raise RequestError("it needs --tls-cert", param="tls_key")
        return None
    key_file, key_param = (key, "tls_key") if key else (cert, "tls_cert")

    def refuse_passphrase() -> NoReturn:  # OpenSSL would ask for it on the terminal.
        advice = f"decrypt it with: openssl pkey -in {key_file} -out plain.key"
        raise RequestError(f"the key in {key_file} is encrypted; {advice}", param=key_param)

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, refuse_passphrase)
    except OSError as error:  # OpenSSL names neither the file nor, for most faults, the cause.
        _check_pem(cert, "CERTIFICATE", "tls_cert")
        _check_pem(key_file, "PRIVATE KEY", key_param, "" if key else "; name the key's file with --tls-key")
        reason = getattr(error, "reason", None)
        if reason in _MISMATCHES:
            message = f"{key_file} is not the key of the first certificate in {cert}"
            raise RequestError(message, param=key_param) from None
        files = f"{cert} or {key}" if key else cert
        problem = f"cannot be used: {reason.replace('_', ' ').lower()}" if reason else "is damaged"
        raise RequestError(f"{files} {problem}", param="tls_cert") from None
    return context


def _check_pem(file: Path, label: str, param: str, advice: str = "") -> None:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise RequestError(f"{file} cannot be read: {error.strerror}", param=param) from None
    if f"{label}-----".encode() in data:
        if b"\n" in data.strip():
            return
        problem = "has no line feeds; PEM needs LF or CRLF at the end of each line"
    elif json.detect_encoding(data).startswith("utf-16"):
        problem = "is UTF-16 text; save it as UTF-8"
    elif not data.removeprefix(b"\xef\xbb\xbf").isascii():
        problem = "is not a PEM file; convert a DER or PKCS #12 (.pfx) file with openssl"
    else:
        problem = f"holds no PEM {label.lower()}{advice}"
    raise RequestError(f"{file} {problem}", param=param)
