import pytest

import stoker

TEMPLATE = "{% for one in messages %}{{ one.role }}: {{ one.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A chat template for the tiny model, which has none."""
    (file := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(TEMPLATE)
    return file


@pytest.fixture(scope="module")
def tiny_model(tiny, template):
    with stoker.load(tiny, chat_template=template, max_running=4, threads=1) as model:
        yield model
