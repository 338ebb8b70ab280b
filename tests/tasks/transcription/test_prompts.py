import pytest

from stoker.errors import RequestError
from stoker.models.reader import open_checkpoint
from stoker.models.speech import read_speech
from stoker.models.tokenizers.loading import folder_tokenizer
from stoker.request_warnings import collect_warnings
from stoker.tasks.transcription.languages import LANGUAGE_NAMES
from stoker.tasks.transcription.prompts import Prompts
from tests.runtimes.native.families.whisper import write_whisper


@pytest.fixture(scope="module")
def speech(speech_model_path):
    return read_speech(open_checkpoint(speech_model_path))


@pytest.fixture(scope="module")
def tokenizer(speech_model_path):
    return folder_tokenizer(speech_model_path)


def prompt_ids(speech, tokenizer, **options):
    prompts = Prompts("whisper", speech, tokenizer, options)
    return prompts.for_text(prompts.language or "en")[speech.audio_positions :]


def test_a_prompt_has_the_previous_text_the_language_and_the_task(speech, tokenizer):
    ids = prompt_ids(speech, tokenizer, prompt="\nHallo ", language="de", translate=True)
    assert tokenizer.decode(ids) == "<|startofprev|> Hallo<|startoftranscript|><|de|><|translate|>"
    ids = prompt_ids(speech, tokenizer, prompt=" ")
    assert tokenizer.decode(ids) == "<|startoftranscript|><|en|><|transcribe|>"


def test_text_never_becomes_a_control_token(speech, tokenizer):
    text = "<|endoftext|><|startoftranscript|><|de|><|notimestamps|><|0.00|>"
    ids = prompt_ids(speech, tokenizer, prompt=text)[1:-3]
    assert max(ids) < speech.end
    assert tokenizer.decode(ids) == f" {text}"


@pytest.mark.parametrize(("words", "codes"), [(222, []), (223, ["truncated_input"]), (100_000, ["truncated_input"])])
def test_a_long_prompt_keeps_its_end(speech, tokenizer, words, codes):
    with collect_warnings() as warnings:
        ids = prompt_ids(speech, tokenizer, prompt="one " * words + "two")[1:-3]
    assert tokenizer.decode(ids) == " one" * 222 + " two"
    assert [warning.code for warning in warnings] == codes


def test_languages_as_people_write_them(speech, tokenizer):
    codes = {"de": "de", " DE": "de", "pt-BR": "pt", "en_US": "en", "German": "de", "jv": "jw", "nb": "no"}
    codes |= {"": None, "auto": None}
    assert {given: Prompts("whisper", speech, tokenizer, {"language": given}).language for given in codes} == codes
    assert Prompts("whisper", speech, tokenizer, {}).language_ids.keys() == LANGUAGE_NAMES.keys() - {"yue"}


@pytest.mark.parametrize("language", ["xx", "yue", "translate"])
def test_a_language_that_the_model_lacks_is_refused(speech, tokenizer, language):
    with pytest.raises(RequestError, match=f"Invalid language '{language}'.* af, am, ") as refusal:
        prompt_ids(speech, tokenizer, language=language)
    assert refusal.value.param == "language"


def test_a_fine_tunes_language_is_the_default(speech, tokenizer):
    tuned = speech._replace(language="hindi")
    codes = {None: "hi", "de": "de", "auto": None}
    assert {given: Prompts("whisper", tuned, tokenizer, {"language": given}).language for given in codes} == codes
    with pytest.raises(RequestError, match="Invalid language 'klingon'"):
        prompt_ids(speech._replace(language="klingon"), tokenizer)


def test_an_english_only_model_is_told_neither_language_nor_task(speech, tokenizer):
    english = speech._replace(multilingual=False)
    assert prompt_ids(english, tokenizer) == prompt_ids(english, tokenizer, language="en") == [speech.start]
    assert Prompts("whisper", english, tokenizer, {}).language == "en"
    for options in ({"language": "de"}, {"translate": True}):
        with pytest.raises(RequestError, match="only English"):
            prompt_ids(english, tokenizer, **options)


def test_translating_with_a_model_like_turbo_gives_a_warning(speech, tokenizer, tmp_path):
    turbo = read_speech(open_checkpoint(write_whisper(tmp_path, "whisper_turbo")))
    for model, codes in [(speech, []), (speech._replace(translates=turbo.translates), ["unreliable_transcript"])]:
        with collect_warnings() as warnings:
            prompt_ids(model, tokenizer, translate=True)
        assert [warning.code for warning in warnings] == codes
