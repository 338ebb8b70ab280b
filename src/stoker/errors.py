"""The errors that Stoker raises. Each message is one line, fit to show to a user."""


class StokerError(Exception):
    """Base of every error that Stoker raises on purpose."""


class ModelError(StokerError):
    """A model is missing, damaged or unsupported, or cannot be loaded with the given options."""


class DeviceError(StokerError):
    """A GPU or its driver is missing, unusable, out of memory or lost."""


class RequestError(StokerError, ValueError):
    """The request cannot be served as written. `param` names the field."""

    def __init__(self, message: str, *, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ParseError(StokerError, ValueError):
    """A reply was cut short, or does not fit its class. `text` is what the model wrote."""

    def __init__(self, message: str, *, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class EngineError(StokerError):
    """The engine failed or is gone; the request was not at fault."""

    def __init__(self, message: str, *, code: str = "engine_error") -> None:
        super().__init__(message)
        self.code = code
