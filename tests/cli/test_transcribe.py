import json
import signal
import subprocess
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pytest

import stoker
from stoker.cli.transcription import job
from tests.cli.commands import STOKER, error_line, listed, run_here, succeed
from tests.extras import need
from tests.speech import RATE, encoded, speak

need("av", "audio")

SENTENCE = "Good morning, my name is John."


@pytest.fixture(scope="module")
def loaded(speech_model_path):
    with stoker.load(str(speech_model_path)) as model:
        yield model


@pytest.fixture(autouse=True)
def recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.wav", "my talk.flac"):
        Path(name).write_bytes(encoded(speak(SENTENCE), name.rpartition(".")[2]))
    Path("memo.txt").write_bytes(Path("a.wav").read_bytes())
    Path("bad.mp3").write_text("This is not audio.")


@pytest.fixture
def whisper(loaded, monkeypatch):
    """Lets the commands share one loaded model, whatever they name."""
    monkeypatch.setattr("stoker.library.model.load", lambda *_, **__: loaded)
    monkeypatch.setattr(type(loaded), "close", lambda _self: None)
    monkeypatch.setattr(type(loaded), "__exit__", lambda *_: None)


@pytest.mark.usefixtures("whisper")
class TestWithOneModel:
    def test_each_format_goes_to_standard_output(self):
        assert succeed("transcribe", "m", "a.wav") == f"{SENTENCE}\n"
        assert succeed("transcribe", "m", "a.wav", "--format", "vtt", "-o", "-").startswith("WEBVTT\n\n00:00:00.")
        lines = succeed("transcribe", "m", "a.wav", "my talk.flac", "--format", "json").splitlines()
        assert [(one["file"], one["text"], one["language"]) for one in map(json.loads, lines)] == [
            ("a.wav", SENTENCE, "english"),
            ("my talk.flac", SENTENCE, "english"),
        ]

    def test_the_name_of_the_output_gives_the_format(self):
        assert succeed("transcribe", "m", "a.wav", "-o", "a.SRT") == ""
        assert Path("a.SRT").read_text() == succeed("transcribe", "m", "a.wav", "--format", "srt")

    def test_a_bad_file_does_not_end_the_others(self):
        files = "bad.mp3", "a.wav", "missing.wav", ".", "my talk.flac"
        result = run_here("transcribe", "m", *files)
        assert (result.returncode, result.stdout) == (
            1,
            f"==> a.wav <==\n{SENTENCE}\n==> my talk.flac <==\n{SENTENCE}\n",
        )
        assert [line.split(": ")[1] for line in result.stderr.splitlines()] == ["bad.mp3", "missing.wav", "."]
        assert run_here("transcribe", "m", *files, "-o", "out/new", "--format", "vtt").returncode == 1
        assert sorted(file.name for file in Path("out/new").iterdir()) == ["a.vtt", "my talk.vtt"]

    def test_the_flags_reach_the_model(self, loaded):
        flags = "--language", "en", "--translate", "--prompt", "Ann", "--temperature", 0.2, "--seed", 3
        with patch.object(type(loaded), "transcribe", autospec=True, side_effect=type(loaded).transcribe) as call:
            succeed("transcribe", "m", "a.wav", *flags)
        expected = {"language": "en", "translate": True, "prompt": "Ann", "temperature": 0.2, "seed": 3}
        assert call.call_args.kwargs == expected

    def test_a_wrong_language_is_reported_once(self):
        assert "--language" in error_line(run_here("transcribe", "m", "a.wav", "my talk.flac", "--language", "xx"), 2)

    def test_a_model_that_cannot_translate_is_reported_once(self, loaded, monkeypatch):
        monkeypatch.setattr(loaded._pipeline, "speech", loaded._pipeline.speech._replace(multilingual=False))
        assert "only English" in error_line(run_here("transcribe", "m", "a.wav", "my talk.flac", "--translate"))

    def test_silence_is_noted(self):
        Path("quiet.wav").write_bytes(encoded(np.zeros(RATE)))
        assert "no speech" in error_line(run_here("transcribe", "m", "quiet.wav"), 0)

    def test_progress_is_drawn_on_a_terminal_and_erased(self, monkeypatch):
        monkeypatch.setattr(job, "can_show_progress", lambda: True)
        result = run_here("transcribe", "m", "a.wav")
        assert result.stdout == f"{SENTENCE}\n"
        assert "a.wav: 00:00 of 00:0" in result.stderr
        assert "a.wav" not in result.stderr.rpartition("\r\x1b[K")[2]

    @pytest.mark.parametrize(
        "arguments",
        [
            ["chat"],
            ["generate", "Hi", "--no-stdin"],
            ["bench"],
            ["compare"],
            ["batch", "in.csv", "--prompt", "{a}", "-o", "o.csv"],
        ],
    )
    def test_other_verbs_say_what_to_do_with_a_speech_model(self, speech_model_path, arguments):
        Path("in.csv").write_text("a\n1\n")
        assert "run: stoker transcribe" in error_line(run_here(arguments[0], speech_model_path, *arguments[1:]))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["a.wav", "b.wav", "--format", "srt"], "name a folder"),
        (["a.wav", "b.wav", "-o", "all.txt"], "need a folder"),
        (["a.wav", "other/A.mp3", "-o", "out"], "would both be written"),
        (["a.wav", "-o", "a.srt", "--format", "vtt"], "--format is vtt"),
        (["a.wav", "-o", "my talk.flac"], "exists"),
        (["memo.txt", "-o", "."], "the recording itself"),
        (["a.wav", "-o", "absent/a.txt"], "not a writable folder"),
    ],
)
def test_a_wrong_output_is_refused_before_the_model_loads(arguments, reason):
    assert reason in error_line(run_here("transcribe", "./no-model", *arguments), 2)


def test_a_missing_extra_is_reported_before_the_model_loads():
    with patch.dict("sys.modules", av=None):
        assert "[audio]" in error_line(run_here("transcribe", "./no-model", "a.wav"))


def test_a_chat_model_is_refused(owl):
    assert "not a speech model" in error_line(run_here("transcribe", owl, "a.wav"))


@pytest.mark.slow
def test_piped_audio(speech_model_path):
    command = [*STOKER, "transcribe", speech_model_path, "-"]
    result = subprocess.run(
        command, input=encoded(speak(SENTENCE), "m4a"), capture_output=True, timeout=120, check=True
    )
    assert result.stdout == f"{SENTENCE}\n".encode()


@pytest.mark.slow
def test_ctrl_c_ends_the_command_and_its_engine(speech_model_path):
    """The fifth file starts after the first has ended. It is a pipe that stays open, so the command cannot finish."""
    command = [*STOKER, "transcribe", speech_model_path, "a.wav", "./a.wav", "my talk.flac", "./my talk.flac", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"==> a.wav <==\n"
        engines = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (130, b"")
    assert not any(engine.is_running() for engine in engines)


@pytest.mark.usefixtures("runtimes")
def test_pull_takes_one_copy_of_the_weights(speech_model_path, hub, cache):
    hub.files = dict.fromkeys(("pytorch_model.bin", "tf_model.h5", "model.fp32-00001-of-00001.safetensors"), b"copy")
    hub.add_folder(speech_model_path)
    succeed("pull", "org/owl")
    assert {file.name for file in cache.glob("*/snapshots/*/*") if file.suffix != ".json"} == {"model.safetensors"}
    assert listed() == ["org/owl"]
    report = succeed("doctor", "org/owl", "--context", 4096, "--device", "cuda")
    assert "runs on the CPU" in report
    assert "whisper, 38M parameters" in report
    assert report.split()[-2:] == ["Fits", "yes"]
