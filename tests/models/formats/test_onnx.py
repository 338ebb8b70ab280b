import json

import pytest

from stoker.errors import ModelError
from stoker.models.reader import open_checkpoint
from tests.checkpoints import write_tiny
from tests.runtimes.contract.onnx_exports import write_export


def edit_genai(folder, edit):
    config = json.loads((write_export("genai-int4", folder) / "genai_config.json").read_text())
    edit(config)
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


def test_a_genai_folder_is_described_by_its_own_config(tmp_path):
    checkpoint = open_checkpoint(write_export("genai-int4", tmp_path))
    assert (checkpoint.format, checkpoint.vocab_size, checkpoint.end_tokens) == ("onnx", 203, {2})
    assert [file.name for file in checkpoint.weight_files] == ["model.onnx", "model.onnx.data"]
    assert checkpoint.config["max_position_embeddings"] == 1024
    assert (checkpoint.sampling_defaults["temperature"], checkpoint.sampling_defaults.get("top_k")) == (0, None)


def test_genai_sampling_settings_are_the_defaults(tmp_path):
    search = {"do_sample": True, "temperature": 0.6, "top_k": 20}
    assert open_checkpoint(edit_genai(tmp_path, lambda c: c.update(search=search))).sampling_defaults == {
        "temperature": 0.6,
        "top_k": 20,
    }


def test_a_context_ends_where_the_graph_would_change_its_rope_factors(tmp_path):
    folder = edit_genai(tmp_path, lambda config: config["model"].update(type="phi3", context_length=131072))
    assert open_checkpoint(folder).config["max_position_embeddings"] == 4096


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config["model"].pop("vocab_size"), "genai_config.json: .*vocab_size"),
        (lambda config: config["model"]["decoder"].pop("filename"), "pipeline"),
        (lambda config: config["model"]["decoder"].update(filename="gone.onnx"), "gone.onnx is missing"),
    ],
)
def test_an_error_in_a_genai_config_is_named(tmp_path, edit, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(edit_genai(tmp_path, edit))


def test_graphs_below_a_repository_share_its_config(tmp_path):
    (write_tiny(tmp_path) / "onnx").mkdir()
    for name in ("model.onnx", "model_q4.onnx", "model_q4.onnx_data", "model_q4f16.onnx"):
        (tmp_path / "onnx" / name).touch()
    chosen = open_checkpoint(tmp_path / "onnx" / "model_q4.onnx")
    assert (chosen.path, [file.name for file in chosen.weight_files]) == (
        tmp_path,
        ["model_q4.onnx", "model_q4.onnx_data"],
    )
    assert open_checkpoint(tmp_path).format == "safetensors"
    (tmp_path / "model.safetensors").unlink()
    for folder in (tmp_path, tmp_path / "onnx"):
        assert open_checkpoint(folder).weight_files == (tmp_path / "onnx" / "model.onnx",)
    (tmp_path / "onnx" / "model.onnx").unlink()
    with pytest.raises(ModelError, match=r"several graphs.*onnx/model_q4\.onnx, onnx/model_q4f16\.onnx"):
        open_checkpoint(tmp_path)


def test_a_folder_that_mlx_quantized_has_a_format_of_its_own(tmp_path):
    assert open_checkpoint(write_tiny(tmp_path, quantization={"group_size": 64, "bits": 4})).format == "mlx"
