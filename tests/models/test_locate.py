import json

import huggingface_hub
import pytest

from stoker.errors import ModelError
from stoker.models.formats.gguf.files import companion_on_disk
from stoker.models.hub.installed import installed_models
from stoker.models.hub.locate import locate
from stoker.models.hub.names import parse_hub_name
from stoker.models.reader import open_checkpoint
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

    def list_repo_files(self, repository, revision):
        self.calls += 1
        return list(self.files)

    def download_files(self, repository, names, folder, commit):
        for name, content in self.files.items():
            if name in names:
                (self.snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                (self.snapshot / name).write_text(content)
        return self.snapshot

    def downloaded(self):
        return {str(file.relative_to(self.snapshot)) for file in self.snapshot.rglob("*") if file.is_file()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))  # LM Studio's folder is found from there.
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    monkeypatch.setattr("stoker.models.hub.model_download.download_files", hub.download_files)
    # These files have no headers.
    monkeypatch.setattr("stoker.models.hub.model_download.check_before_download", lambda *_: None)
    return hub


def test_a_local_path_is_named_after_its_last_part(tmp_path, monkeypatch):
    (tmp_path / "org" / "name").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert locate("org/name") == ("name", tmp_path / "org" / "name", None)
    assert locate(".").name == tmp_path.name


@pytest.mark.parametrize("model", ["models/absent.gguf", "./absent", "absent", ""])
def test_a_missing_path_is_named_and_never_looked_up(hub, model):
    with pytest.raises(ModelError, match=f"'{model}' is missing"):
        locate(model)
    assert hub.calls == 0


def test_only_needed_files_are_downloaded_and_only_once(hub):
    hub.files = SHARDED | {"onnx/model.onnx": "", "onnx/config.json": "", "consolidated.safetensors": ""}
    assert locate("org/name") == locate("org/name") == ("org/name", hub.snapshot, None)
    assert (hub.downloaded(), hub.calls) == (set(SHARDED), 1)


def test_a_template_that_only_the_processor_has_is_downloaded_and_read(hub, tmp_path):
    tokenizer = (write_fim_model(tmp_path / "tiny", "qwen") / "tokenizer.json").read_text()
    hub.files = SHARDED | {"tokenizer.json": tokenizer, "chat_template.json": '{"chat_template": "{{ messages }}"}'}
    assert folder_tokenizer(locate("org/name").path).chat_template == "{{ messages }}"


def test_only_whispers_slow_tokenizer_is_downloaded(hub):
    slow = ["config.json", "model.safetensors", "vocab.json", "merges.txt", "added_tokens.json"]
    hub.files = dict.fromkeys(slow, "{}")
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        locate("org/name")
    hub.files["normalizer.json"] = "{}"
    assert locate("org/name") == locate("org/name")
    assert (hub.downloaded(), hub.calls) == (set(hub.files), 2)


@pytest.mark.parametrize(
    ("weights", "kind"), [("pytorch_model.bin", "pickled"), ("model.bin", "CTranslate2"), ("weights.npz", "MLX")]
)
def test_weights_of_another_format_are_named(hub, tmp_path, weights, kind):
    hub.files = dict.fromkeys(["config.json", weights], "{}")
    with pytest.raises(ModelError, match=f"has {weights}.*{kind}"):
        locate("org/name")
    with pytest.raises(ModelError, match=f"has {weights}.*{kind}"):
        open_checkpoint(hub.download_files("org/name", hub.files, None, None))


def test_an_interrupted_download_is_completed(hub):
    hub.files = SHARDED
    (locate("org/name").path / "two.safetensors").unlink()
    assert (locate("org/name").path / "two.safetensors").exists()


def test_a_quantization_picks_its_file_or_all_its_parts(hub):
    hub.files = GGUF
    assert locate("org/name:F16").path.name == "m-f16.gguf"
    assert locate("org/name:q8_0") == locate("org/name:q8_0")
    assert locate("org/name:Q8_0").path.name == "m-Q8_0-00001-of-00002.gguf"
    assert (len(hub.downloaded() - {"mmproj-F16.gguf"}), hub.calls) == (3, 2)


def test_a_gguf_repository_lists_its_variants(hub):
    hub.files = GGUF
    with pytest.raises(ModelError, match=r"no complete Q2_K file.* BF16, F16, Q8_0$"):
        locate("org/name:Q2_K")
    hub.files = {name: "" for name in GGUF if "00002-of" not in name}
    with pytest.raises(ModelError, match=r"neither a Q4_K_M nor a Q8_0 file.* BF16, F16$"):
        locate("org/name")


@pytest.mark.parametrize(
    ("files", "variant", "chosen"),
    [
        ("m-Q8_0 m-Q4_K_M m-Q4_K_S m-UD-Q4_K_M", "", "m-Q4_K_M"),
        ("m-Q8_0 m-Q2_K mtp-m-Q4_K_M", "", "m-Q8_0"),
        ("m-mxfp4 mmproj-m-Q8_0 m.imatrix imatrix", "", "m-mxfp4"),
        (
            "a-long-name-Q4_0 MTP/mtp-m-Q4_0 MTP/m-Q4_0 dflash-Q4_0 eagle3-Q4_0 m-dspark-Q4_0",
            ":Q4_0",
            "a-long-name-Q4_0",
        ),
        ("gemma-4-E4B_q4_0-it gemma-4-E4B-it-mmproj m-Q8_0", ":Q4_0", "gemma-4-E4B_q4_0-it"),
        ("m-BF16-Q4_K_M a-long-name-BF16", ":bf16", "a-long-name-BF16"),
        ("m-Q4_K_M m-UD-Q4_K_M", ":UD-Q4_K_M", "m-UD-Q4_K_M"),
        ("m-IQ4_XS-imatrix m-Q8_0", ":iq4_xs", "m-IQ4_XS-imatrix"),
        ("m-MTP-Q4_0 m-MTP-Q8_0", ":Q4_0", "m-MTP-Q4_0"),
        ("m-Q4_0 m-Q4_0-mtp", ":Q4_0-mtp", "m-Q4_0-mtp"),
        ("Q6_K/m Q8_0/m", ":Q6_K", "Q6_K/m"),
        ("a-Q8_0 b-Q8_0", ":b-Q8_0.gguf", "b-Q8_0"),
    ],
)
def test_the_model_is_chosen_among_a_repositorys_gguf_files(hub, files, variant, chosen):
    hub.files = {f"{name}.gguf": "" for name in files.split()}
    assert locate(f"org/name{variant}").path == locate(f"org/name{variant}").path == hub.snapshot / f"{chosen}.gguf"
    assert hub.calls == 1
    assert [locate(model.name).path for model in installed_models()] == [hub.snapshot / f"{chosen}.gguf"]


@pytest.mark.parametrize("model", ["org/name:Q4_0", "org/name:F16", "org/name:mmproj-F16.gguf", "org/name:Q4_K"])
def test_a_tag_never_selects_a_companion_or_a_longer_tag(hub, model):
    hub.files = dict.fromkeys(["m-Q4_K_M.gguf", "m-BF16.gguf", "MTP/mtp-m-Q4_0.gguf", "mmproj-F16.gguf"], "")
    with pytest.raises(ModelError, match=r"no complete|is no model"):
        locate(model)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("org/name@v1.0:Q8_0", ("org/name", "Q8_0", "v1.0")),
        ("org/name:Q8_0@refs/pr/3", ("org/name", "Q8_0", "refs/pr/3")),
        ("hf.co/org/name:latest", ("org/name", None, None)),
        ("huggingface.co/org/name@main:q4", ("org/name", "q4", None)),
        ("https://huggingface.co/org/name/", ("org/name", None, None)),
        ("https://hf.co/org/name/tree/refs%2Fpr%2F3/Q8_0", ("org/name", "Q8_0", "refs/pr/3")),
        ("https://huggingface.co/org/name/blob/refs/pr/3/config.json", ("org/name", None, "refs/pr/3")),
        ("https://huggingface.co/org/name/resolve/main/a/m%20x.gguf?download=true", ("org/name", "a/m x.gguf", None)),
        ("https://huggingface.co/org/name?show_file_info=m.gguf", ("org/name", "m.gguf", None)),
        ("https://huggingface.co/org/name?show_file_info=model.safetensors", ("org/name", None, None)),
        *((name, None) for name in ("org/name@../x", "hf.co/org/name/tree/..", "hf.co/name", "hf.co/datasets/org")),
        ("https://example.org/org/name", None),
    ],
)
def test_the_spellings_of_a_hub_name(written, meant):
    assert parse_hub_name(written) == meant


def test_tekken_and_the_modules_of_an_embedder_are_downloaded(hub):
    modules = [{"path": path, "type": f"models.{path[2:]}"} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]
    names = ["config.json", "tekken.json", "model.safetensors", "1_Pooling/config.json", "2_Dense/config.json"]
    wanted = dict.fromkeys([*names, "2_Dense/model.safetensors"], "{}") | {"modules.json": json.dumps(modules)}
    hub.files = wanted | {"2_Dense/pytorch_model.bin": "", "params.json": ""}
    (locate("org/name").path / "2_Dense" / "model.safetensors").unlink()
    assert locate("org/name") == locate("org/name")
    assert (hub.downloaded(), hub.calls) == (set(wanted), 2)


def test_a_stale_index_does_not_hide_the_weights(hub):
    hub.files = {name: text for name, text in SHARDED.items() if name.endswith(".json")}
    with pytest.raises(ModelError, match=r"has no one\.safetensors"):
        locate("org/name")
    hub.files |= {f"model-0000{part}-of-00002.safetensors": "" for part in (1, 2)}
    assert locate("org/name") == locate("org/name")
    assert (hub.downloaded(), hub.calls) == (set(hub.files), 2)


@pytest.mark.parametrize(
    ("stem", "first", "has_index"), [("model", 0, True), ("model", 1, True), ("model.safetensors", 1, False)]
)
def test_a_download_finds_shards_that_no_index_names(hub, stem, first, has_index):
    shards = [f"{stem}-{first + part}-of-2.safetensors" for part in range(2)]
    wanted = {name: text for name, text in SHARDED.items() if name.endswith(".json")} | dict.fromkeys(shards, "")
    if not has_index:
        del wanted["model.safetensors.index.json"]
    hub.files = wanted | {"model_fp32/model-1-of-1.safetensors": ""}
    assert locate("org/name") == locate("org/name")
    assert (hub.downloaded(), hub.calls) == (set(wanted), 1)


@pytest.mark.parametrize(
    ("others", "projector"),
    [
        ("mmproj-F32 mmproj-BF16 mmproj-F16 cat-Q8_0", "mmproj-F16"),
        ("mmproj-model-f16 dog-Q8_0", None),
        ("mmproj-dog-f16", None),
        ("mmproj-dog-f16 mmproj-cat-Q8_0 dog-Q8_0", "mmproj-cat-Q8_0"),
    ],
)
def test_a_model_never_gets_the_projector_of_another_in_its_folder(tmp_path, others, projector):
    for name in ("cat-Q4_0", *others.split()):
        (tmp_path / f"{name}.gguf").touch()
    assert companion_on_disk(tmp_path / "cat-Q4_0.gguf", "mmproj") == (projector and tmp_path / f"{projector}.gguf")


def test_a_network_failure_gives_a_one_line_error(hub, monkeypatch):
    def fail(_repository, revision):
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


def test_safetensors_that_are_not_read_do_not_hide_a_graph(hub):
    hub.files = ONNX | {"model.fp16.safetensors": ""}
    assert locate("org/name").path.name == "model.onnx"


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
