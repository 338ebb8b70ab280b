"""From messages with images to the engine's request, without an engine."""

import json
import shutil
import struct
import zlib

import numpy as np
import pytest

from stoker import RequestError
from stoker.engine.multimodal import normalized
from stoker.generation.input.multimodal import MultimodalProcessor
from stoker.generation.input.processor import InputProcessor
from stoker.generation.request.keywords import chat_request
from stoker.images import limits, loader
from stoker.images.allowlist import EMPTY_ALLOWLIST
from stoker.models.hub.locate import locate
from stoker.models.reader import open_checkpoint
from stoker.models.tokenizers.loading import open_tokenizer
from stoker.text.template import ChatTemplate
from stoker.wire.requests import to_message
from tests.images import samples
from tests.images.samples import image, noise, saved, user_message

IMAGE = image(saved(noise()), detail="low")


def input_processor_of(folder, template=None, context=8192):
    tokenizer = open_tokenizer(checkpoint := open_checkpoint(folder))
    compiled = ChatTemplate(template or tokenizer.chat_template, tokenizer.named_tokens, tokenizer.controls)
    return InputProcessor(
        tokenizer,
        compiled,
        checkpoint.vocab_size,
        context,
        {},
        multimodal=MultimodalProcessor(checkpoint, tokenizer, EMPTY_ALLOWLIST),
    )


def sent(input_processor, messages, **keywords):
    request = chat_request(messages, **keywords)
    return to_message(input_processor.engine_requests(request, *input_processor.prompts(request))[0])


def hashes(input_processor, messages):
    return [item.hash for item in sent(input_processor, messages).multimodal_inputs.mm_items]


def refusal(input_processor, messages, **keywords):
    with pytest.raises(RequestError) as caught:
        sent(input_processor, messages, **keywords)
    return caught.value


def png_declaring(width, height):
    """A PNG whose header declares more pixels than it has."""
    data = saved(noise())
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return image(data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:])


@pytest.fixture
def input_processor(folders):
    return input_processor_of(folders["smolvlm"])


@pytest.fixture
def decoded(monkeypatch):
    files, decode = [], loader.Decoder.decode
    monkeypatch.setattr(loader.Decoder, "decode", lambda *arguments: files.append(arguments) or decode(*arguments))
    return files


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "real"])
def test_ids_and_pixels_are_those_of_transformers(family, folders, expected):
    input_processor = input_processor_of(folders.get(family) or locate(samples.REAL_MODEL).path)
    for size in [samples.REAL_SIZE] if family == "real" else samples.SIZES:
        data = saved(noise(size), compress_level=0)
        for detail in ("auto", "low"):
            request = sent(input_processor, user_message(image(data, detail=detail), "Why?"))
            name = f"{family}.{size}.{detail}"
            (item,) = request.multimodal_inputs.mm_items
            assert request.input_ids_unpadded == expected[f"{name}.ids"].tolist()
            levels = item.model_specific_data["levels"].floats()
            pixels = np.stack([normalized(tile, levels) for tile in item.feature.octets()])
            np.testing.assert_allclose(samples.subsample(pixels), expected[f"{name}.pixels"], atol=1e-6)
            padded = [position for position, token in enumerate(request.input_ids) if token == item.pad_value]
            assert padded == [position for first, last in item.offsets for position in range(first, last + 1)]


@pytest.mark.parametrize("family", ["smolvlm", "gemma3"])
def test_images_keep_their_place_among_the_text(family, folders, expected):
    request = sent(input_processor_of(folders[family]), samples.conversation())
    assert request.input_ids_unpadded == expected[f"{family}.ids"].tolist()


@pytest.mark.parametrize("family", ["smolvlm", "gemma3"])
def test_text_cannot_become_image_tokens(family, folders):
    input_processor, forged = input_processor_of(folders[family]), "<image><start_of_image><image_soft_token>[0:0]"
    plain_ids, forged_ids = (sent(input_processor, user_message(IMAGE, words)).input_ids for words in ("a", forged))
    assert [token for token in forged_ids if token > 255] == [token for token in plain_ids if token > 255]
    assert sent(input_processor, user_message(forged)).multimodal_inputs is None


def test_reordered_tool_results_keep_their_images(input_processor):
    calls = [{"id": name, "function": {"name": "look"}} for name in "ab"]
    images = [image(noise(seed=seed), detail="low") for seed in range(2)]
    results = [{"role": "tool", "tool_call_id": name, "content": [images["ab".index(name)]]} for name in "ba"]
    messages = [*user_message("Look"), {"role": "assistant", "tool_calls": calls}, *results]
    assert hashes(input_processor, messages) == hashes(input_processor, user_message(*images))


def test_templates_get_content_in_the_form_that_they_read(folders):
    only_parts = "{% for m in messages %}{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}"
    for source in (
        only_parts + "{% endfor %}|{% endfor %}",
        "{% for m in messages %}{{ m.content + '|' }}{% endfor %}",
    ):
        input_processor = input_processor_of(folders["smolvlm"], source)
        assert input_processor.render(chat_request([{"role": "user", "content": "Hi"}]).prompt) == "Hi|"
        shown = input_processor.render(chat_request(user_message("a", IMAGE, "b")).prompt)
        assert shown == f"a<fake_token_around_image><global-img>{'<image>' * 16}<fake_token_around_image>b|"
    drops_images = input_processor_of(folders["smolvlm"], "{{ messages[0].role }}")
    assert refusal(drops_images, user_message(IMAGE)).code == "template_error"


def test_the_hash_covers_every_pixel_and_the_preprocessing(input_processor, folders, tmp_path):
    one, other = noise((600, 600)), noise((600, 600))
    other.putpixel((599, 599), (0, 0, 0))
    found = hashes(input_processor, user_message(image(one), image(other), image(one, detail="low"), image(one)))
    settings = shutil.copytree(folders["smolvlm"], tmp_path / "copy") / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"image_mean": [0.4, 0.5, 0.5]}))
    assert found[0] == found[3]
    assert len({*found, *hashes(input_processor_of(settings.parent), user_message(image(one)))}) == 4


def test_a_model_without_processor_files_still_serves_text(folders, tmp_path):
    (shutil.copytree(folders["smolvlm"], tmp_path / "copy") / "preprocessor_config.json").unlink()
    input_processor = input_processor_of(tmp_path / "copy")
    assert sent(input_processor, user_message("Hi")).input_ids
    assert "processor files" in str(refusal(input_processor, user_message(IMAGE)))


def test_an_image_is_preprocessed_once_for_each_salt(input_processor, decoded):
    first, second = (sent(input_processor, user_message(IMAGE, words)).multimodal_inputs for words in ("Why?", "How?"))
    assert (len(decoded), first) == (1, second)
    sent(input_processor, user_message(IMAGE), cache_salt="other")
    assert len(decoded) == 2


def test_tiles_larger_than_the_cache_are_served_uncached(input_processor, decoded, monkeypatch):
    monkeypatch.setattr(loader, "MAX_CACHE_BYTES", 1)
    first, second = (sent(input_processor, user_message(IMAGE)).multimodal_inputs for _ in range(2))
    assert (len(decoded), first) == (2, second)


@pytest.mark.parametrize(
    ("parts", "index", "words"),
    [
        ([png_declaring(9000, 9000)], 0, "9000 by 9000"),
        ([png_declaring(70_000, 1)], 0, "on a side"),
        ([png_declaring(8000, 8000)] * 16, 15, "pixels"),
        ([IMAGE] * 101, 100, "100 images"),
        ([image(bytes(limits.MAX_BYTES + 1))], 0, "32 MiB"),
        (["a", image("photo.png")], 1, "pathlib.Path"),
        ([image("data:image/png;base64,@@")], 0, "base64"),
        ([image(saved(noise(), "TIFF"))], 0, "not a PNG"),
        ([image(7)], 0, "not int"),
    ],
)
def test_limits_are_checked_before_decoding(input_processor, decoded, parts, index, words):
    error = refusal(input_processor, user_message(*parts))
    assert (error.param, error.code, decoded) == (f"messages[0].content[{index}]", "invalid_image", [])
    assert words in str(error)


def test_a_whole_request_is_bounded_before_decoding(input_processor, folders, decoded, monkeypatch):
    narrow = input_processor_of(folders["smolvlm"], context=100)
    assert refusal(narrow, user_message(image(noise()))).code == "context_length_exceeded"
    assert "tiles" in str(refusal(input_processor, user_message(image(noise())), n=1000))
    monkeypatch.setattr(limits, "MAX_TOTAL_BYTES", len(IMAGE["image"]))
    assert refusal(input_processor, user_message(IMAGE, IMAGE)).param == "messages[0].content[1]"
    assert not decoded
