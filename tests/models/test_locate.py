import json

import huggingface_hub
import pytest

from stoker.errors import ModelError
from stoker.models.hub.locate import locate
from stoker.models.tokenizers.loading import folder_tokenizer
from tests.fim_models import write_fim_model

SHARDS = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})
SHARDED = dict.fromkeys(["config.json", "tokenizer.json", "one.safetensors", "two.safetensors"], "{}") | {
    "model.safetensors.index.json": SHARDS
}
GGUF = dict.fromkeys(
    [
        "m-BF16.gguf",
        "m-f16.gguf",
        "mmproj-F16.gguf",
        "Q8_0/m-Q8_0-00001-of-00002.gguf",
        "Q8_0/m-Q8_0-00002-of-00002.gguf",
    ],
    "",
)


class Hub:
    """Replaces the network, and downloads into a private cache."""

    def __init__(self, cache):
        self.files, self.calls = {}, 0
        self.root = cache / "models--org--name"
        self.snapshot = self.root / "snapshots" / "abc"

    def list_repo_files(self, repository):
        self.calls += 1
        return list(self.files)

    def download_files(self, repository, names, folder):
        for name, content in self.files.items():
            if name in names:
                (self.snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                (self.snapshot / name).write_text(content)
        (self.root / "refs").mkdir(exist_ok=True)
        (self.root / "refs" / "main").write_text("abc")
        return self.snapshot

    def downloaded(self):
        return {str(file.relative_to(self.snapshot)) for file in self.snapshot.rglob("*") if file.is_file()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    monkeypatch.setattr("stoker.models.hub.download.download_files", hub.download_files)
    return hub


def test_a_local_path_is_named_after_its_last_part(tmp_path, monkeypatch):
    (tmp_path / "org" / "name").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert locate("org/name") == ("name", tmp_path / "org" / "name")
    assert locate(".").name == tmp_path.name


@pytest.mark.parametrize("model", ["models/absent.gguf", "./absent", "absent", ""])
def test_a_missing_path_is_named_and_never_looked_up(hub, model):
    with pytest.raises(ModelError, match=f"'{model}' is missing"):
        locate(model)
    assert hub.calls == 0


def test_only_needed_files_are_downloaded_and_only_once(hub):
    hub.files = SHARDED | {"onnx/model.onnx": "", "onnx/config.json": "", "consolidated.safetensors": ""}
    assert locate("org/name") == locate("org/name") == ("org/name", hub.snapshot)
    assert (hub.downloaded(), hub.calls) == (set(SHARDED), 1)


def test_a_template_that_only_the_processor_has_is_downloaded_and_read(hub, tmp_path):
    tokenizer = (write_fim_model(tmp_path / "tiny", "qwen") / "tokenizer.json").read_text()
    hub.files = SHARDED | {"tokenizer.json": tokenizer, "chat_template.json": '{"chat_template": "{{ messages }}"}'}
    assert folder_tokenizer(locate("org/name").path).chat_template == "{{ messages }}"


def test_an_interrupted_download_is_completed(hub):
    hub.files = SHARDED
    (locate("org/name").path / "two.safetensors").unlink()
    assert (locate("org/name").path / "two.safetensors").exists()


def test_a_quantization_picks_its_file_or_all_its_parts(hub):
    hub.files = GGUF
    assert locate("org/name:F16").path.name == "m-f16.gguf"
    assert locate("org/name:q8_0") == locate("org/name:q8_0")
    assert locate("org/name:Q8_0").path.name == "m-Q8_0-00001-of-00002.gguf"
    assert (len(hub.downloaded()), hub.calls) == (3, 2)


@pytest.mark.parametrize("model", ["org/name", "org/name:Q2_K"])
def test_a_gguf_repository_lists_its_variants(hub, model):
    hub.files = GGUF
    with pytest.raises(ModelError, match="BF16, Q8_0, f16"):
        locate(model)


def test_a_network_failure_gives_a_one_line_error(hub, monkeypatch):
    def fail(_repository):
        raise ConnectionError("no\nroute")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", fail)
    with pytest.raises(ModelError, match=r"^org/name .* no route$"):
        locate("org/name")


ONNX = dict.fromkeys(
    ["config.json", "tokenizer.json", "onnx/model.onnx", "onnx/model_q4.onnx", "onnx/model_q4.onnx_data"], "{}"
)
GENAI = {
    f"{folder}/{name}": "{}"
    for folder in ("cpu/int4", "gpu/int4", "gpu/fp16")
    for name in ("genai_config.json", "tokenizer.json", "phi.onnx", "phi.onnx.data")
}


def test_a_variant_picks_a_graph_and_its_weights(hub):
    hub.files = ONNX
    assert locate("org/name:Q4").path == locate("org/name:q4").path == hub.snapshot / "onnx" / "model_q4.onnx"
    assert (hub.downloaded(), hub.calls) == (set(ONNX) - {"onnx/model.onnx"}, 1)
    assert locate("org/name").path == locate("org/name").path == hub.snapshot / "onnx" / "model.onnx"
    assert hub.calls == 2


def test_a_cached_graph_does_not_replace_safetensors(hub):
    hub.files = ONNX | {"model.safetensors": ""}
    assert locate("org/name:fp32").path.name == "model.onnx"
    assert (locate("org/name").path / "model.safetensors").exists()


@pytest.mark.parametrize(("variant", "folder"), [("fp16", "gpu/fp16"), ("cpu.int4", "cpu/int4")])
def test_a_variant_picks_a_genai_folder(hub, variant, folder):
    hub.files = GENAI
    assert locate(f"org/name:{variant}").path == locate(f"org/name:{variant}").path == hub.snapshot / folder
    assert (hub.downloaded(), hub.calls) == ({name for name in GENAI if name.startswith(folder)}, 1)


@pytest.mark.parametrize("model", ["org/name", "org/name:int4"])
def test_an_onnx_repository_lists_its_variants(hub, model):
    hub.files = GENAI
    with pytest.raises(ModelError, match=r"VARIANT with one of cpu\.int4, fp16, gpu\.int4"):
        locate(model)
