"""The sizes and special tokens of a model that turns speech into text."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, structs

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint, read_json_as
from stoker.models.families import whisper
from stoker.models.formats.safetensors import added_token_ids
from stoker.options import EngineOptions

SAMPLE_RATE = 16_000
FRAME_SAMPLES = 160  # from one frame of the spectrogram to the next
TIMESTAMP_SAMPLES = 2 * FRAME_SAMPLES  # from one timestamp token, or one position of the encoder, to the next


class Speech(NamedTuple):
    """The vocabulary's order is: text, `end`, `start`, the languages, six more special tokens, and the timestamps."""

    window_samples: int  # the most in one request
    audio_positions: int  # A prompt begins with this many placeholders.
    text_positions: int  # for the rest of the prompt, and the output
    multilingual: bool  # If this is not set, a prompt names neither a language nor a task.
    end: int  # <|endoftext|>
    start: int  # <|startoftranscript|>
    no_timestamps: int
    max_initial_timestamp: int  # the latest that an output may begin with, counted from `first_timestamp`
    translates: bool = True  # Turbo and the distilled models, whose decoders are shorter, learnt only to transcribe.
    language: str = ""  # the default that a fine-tune may set, as a code or an English name

    @property
    def languages(self) -> range:
        """The tokenizer spells these with their codes, as in <|en|>."""
        return range(self.start + 1, self.translate)

    @property
    def translate(self) -> int:
        return self.no_timestamps - 5

    @property
    def transcribe(self) -> int:
        return self.no_timestamps - 4

    @property
    def start_of_previous(self) -> int:
        return self.no_timestamps - 2

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    @property
    def timestamps(self) -> range:
        """These mark the times from the start of a window to its end."""
        return range(self.first_timestamp, self.first_timestamp + self.window_samples // TIMESTAMP_SAMPLES + 1)


class _Generation(Struct):
    is_multilingual: bool | None = None
    no_timestamps_token_id: int | None = None
    max_initial_timestamp_index: Annotated[int, Meta(ge=0)] | None = None
    language: str | list[str] | None = None  # transformers takes a list as one for each input of a batch.


class _Features(Struct):
    """These are the same for all of OpenAI's models, and no other values are implemented."""

    sampling_rate: Literal[16_000] = 16_000
    hop_length: Literal[160] = 160
    n_fft: Literal[400] = 400


class _Processor(Struct):
    feature_extractor: _Features | None = None


_MULTILINGUAL_VOCABULARY = 51_865  # English-only models have one token fewer.
_MAX_INITIAL_TIMESTAMP = SAMPLE_RATE // TIMESTAMP_SAMPLES  # one second
_PARTIAL_CLASSES = {"WhisperForCausalLM": "decoder", "WhisperForAudioClassification": "encoder"}


def transcribes(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type in whisper.FAMILIES


def read_speech(checkpoint: Checkpoint) -> Speech | None:
    """What an older fine-tune leaves out of generation_config.json follows from its vocabulary."""
    if not transcribes(checkpoint):
        return None
    config = checkpoint.parse_config(whisper.WhisperConfig)
    stated = read_json_as(checkpoint.path / "generation_config.json", _Generation)
    read_json_as(checkpoint.path / "preprocessor_config.json", _Features)
    read_json_as(checkpoint.path / "processor_config.json", _Processor)
    multilingual, initial = stated.is_multilingual, stated.max_initial_timestamp_index
    speech = Speech(
        window_samples=config.max_source_positions * TIMESTAMP_SAMPLES,
        audio_positions=config.audio_positions,
        text_positions=config.max_target_positions,
        multilingual=config.vocab_size >= _MULTILINGUAL_VOCABULARY if multilingual is None else multilingual,
        end=config.eos_token_id,
        start=config.decoder_start_token_id,
        no_timestamps=stated.no_timestamps_token_id or _find_no_timestamps(checkpoint, config),
        max_initial_timestamp=_MAX_INITIAL_TIMESTAMP if initial is None else initial,
        translates=config.num_hidden_layers >= config.encoder_layers,
        language=stated.language.strip("<|>") if isinstance(stated.language, str) else "",
    )
    if not (speech.end < speech.start < speech.translate and speech.timestamps.stop <= config.vocab_size):
        raise ModelError(f"{checkpoint.config_file}: the special tokens and timestamps do not fit the vocabulary")
    return speech


def _find_no_timestamps(checkpoint: Checkpoint, config: whisper.WhisperConfig) -> int:
    """The timestamps follow this token. They end the vocabulary, unless a fine-tune has padded or extended it."""
    listed = added_token_ids(checkpoint.path, {"<|notimestamps|>"})
    return min(listed, default=config.vocab_size - config.max_source_positions - 2)


def check_speech_model(checkpoint: Checkpoint, options: EngineOptions) -> None:
    if options.runtime not in ("auto", "native") or checkpoint.format != "safetensors":
        needs = "safetensors in the layout of transformers, and the native runtime"
        raise ModelError(f"{checkpoint.path}: a speech model needs {needs}")
    for name, part in _PARTIAL_CLASSES.items():
        if checkpoint.config.get("architectures") == [name]:
            raise ModelError(f"{checkpoint.path} cannot transcribe: a {name} has only Whisper's {part}")
    if options.lora:
        raise ModelError(f"{checkpoint.path} is a speech model, which takes no adapter; merge it into the weights")


def speech_options(checkpoint: Checkpoint, options: EngineOptions) -> tuple[EngineOptions, list[str]]:
    """Resets the options that do not apply to a speech model, and also returns a warning for each that was set.

    They are not refused, because a server gives its options to every model.
    """
    path, warnings = checkpoint.path, []
    if options.context is not None:
        warnings.append(f"context {options.context} is not used for {path}, whose windows have a fixed size")
    if options.device not in ("auto", "cpu"):
        warnings.append(f"{path} runs on the CPU, and not on {options.device}: speech models need the CPU")
    if options.speculate not in ("auto", "off"):
        warnings.append(f"{path} is a speech model, which runs without speculative decoding")
    return structs.replace(options, context=None, device="cpu", speculate="off"), warnings
