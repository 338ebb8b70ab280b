"""A thinking block's signature. It proves nothing here, but it carries back thinking that the client did not want."""

import base64

_PREFIX = "stoker:"


def signature(hidden: str = "") -> str:
    return _PREFIX + base64.b64encode(hidden.encode()).decode()


def hidden_thinking(signature: str) -> str:
    """Nothing, if the signature is another server's."""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode() if signature.startswith(_PREFIX) else ""
    except ValueError:
        return ""
