"""POST /api/create and /api/copy, which make presets."""

from collections.abc import Iterator
from typing import Annotated, Any, Required, TypedDict

from msgspec import Meta

from stoker.api.body import Absent, Alias, BodyDecoder, Name, required
from stoker.api.dialect import Call, JsonRoute
from stoker.api.models import ModelInfo
from stoker.api.ollama.request import IGNORED, UNSUPPORTED, OllamaOptions, read_options, unset_fields
from stoker.api.replies import json_line, warnings_field
from stoker.checks import checked
from stoker.errors import RequestError
from stoker.generation.preset import Preset
from stoker.request_warnings import collected_warnings, warn_ignored

MAX_SYSTEM_LENGTH = 1 << 20

_OWN_TEMPLATE = "a preset uses its base's Jinja chat template, which --chat-template replaces"
_NO_FILES = "from must name an offered model; to serve a file, name it in stoker serve"
_SHARED_WEIGHTS = "a preset shares its base's weights; pull a quantized model, or serve with --weights"
# Each field that would make another model than a preset can be, with the reason for refusing it.
_REFUSED = {
    **dict.fromkeys(("template", "renderer", "parser"), _OWN_TEMPLATE),
    **dict.fromkeys(("files", "draft_files", "remote_host"), _NO_FILES),
    **dict.fromkeys(("quantize", "quantization", "draft_quantize"), _SHARED_WEIGHTS),
    **dict.fromkeys(("modelfile", "path"), "send its settings as from, system and parameters"),
    "adapters": "load the adapter with --lora, and give its name as from",
    "messages": "a preset holds no messages but its system prompt",
}

CreateBody = TypedDict(
    "CreateBody",
    {
        "model": Annotated[str, Absent(("",))],
        "name": Annotated[str, Alias("model"), Absent(("",))],
        "from": Annotated[str, Absent(("",))],
        "system": Annotated[str, Meta(max_length=MAX_SYSTEM_LENGTH)],
        "parameters": OllamaOptions,
        "stream": bool,
    },
    total=False,
)


class CopyBody(TypedDict):
    source: Required[Name]
    destination: Required[Name]


def _create(call: Call) -> dict[str, Any] | Iterator[bytes]:
    body = call.body
    for field, reason in _REFUSED.items():
        if body.get(field):
            raise RequestError(f"{field} is not supported: {reason}", param=field, code="unsupported_parameter")
    name = required(body, "model")
    base = call.models.describe_exactly(required(body, "from"), "from")
    parameters = body.get("parameters", {})
    sampling = dict(read_options(parameters, "parameters"))
    if (sampling or body.get("system")) and "generate" not in base.engine_info.features:
        field = "parameters" if sampling else "system"
        raise RequestError(f"{field} would have no effect, since {base.name} does not generate text", param=field)
    _warn_of_loading_options(parameters, base)
    inherited = _settings_of(base)
    kept = {field: value for field, value in inherited.sampling.items() if field not in unset_fields(parameters)}
    call.models.save_preset(Preset(name, inherited.base, body.get("system") or inherited.system, kept | sampling))
    if not body.get("stream", True):
        return {"status": "success"}
    # Ollama's clients show nothing of a line but its status.
    lines = [{"status": f"warning: {warning.message}"} for warning in collected_warnings()]
    return map(json_line, [*lines, {"status": "success"} | warnings_field()])


def _copy(call: Call) -> dict[str, Any]:
    source = _settings_of(call.models.describe_exactly(call.body["source"], "source"))
    preset = Preset(call.body["destination"], source.base, source.system, source.sampling)
    call.models.save_preset(preset, "destination")
    return {"status": "success"}


def _settings_of(model: ModelInfo) -> Preset:
    return model.preset or Preset(model.name, model.name)


def _warn_of_loading_options(parameters: dict[str, Any], base: ModelInfo) -> None:
    if checked(parameters.get("num_ctx"), int | None, "parameters.num_ctx") not in (None, base.context):
        reason = f"a preset shares its base's context of {base.context} tokens, which --context sets"
        warn_ignored("parameters.num_ctx", reason)
    for name, value in parameters.items():
        if value is not None and f"options.{name}" in IGNORED:
            warn_ignored(f"parameters.{name}", "a preset holds only settings for Stoker's sampler")


def _as_parameter(path: str) -> str:
    return path.replace("options.", "parameters.", 1)


_CREATE = BodyDecoder(
    CreateBody,
    {_as_parameter(path): off for path, off in UNSUPPORTED.items() if path.startswith("options.")},
    {*_REFUSED, *(_as_parameter(path) for path in IGNORED if path.startswith("options."))},
)
ROUTES = [
    JsonRoute("POST", "/api/create", "Make a preset", _create, _CREATE, media_type="application/x-ndjson"),
    JsonRoute("POST", "/api/copy", "Copy a preset, or give a model another name", _copy, BodyDecoder(CopyBody)),
]
