import pytest

import stoker
from tests.extras import need
from tests.runtimes.contract.subjects import subject_modules


@pytest.mark.parametrize(("runtime", "module"), [pytest.param(*pair, id=pair[0]) for pair in subject_modules().items()])
def test_the_real_model_answers_a_chat(small_model_path, tmp_path, runtime, module):
    need(module.NEEDS, runtime)
    with stoker.load(module.write_small(small_model_path, tmp_path), runtime=runtime, context=256) as model:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in model.chat(question, max_tokens=10, temperature=0).result().text
