"""The log names the cause of a failure, and never quotes a request."""

import logging
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from stoker.errors import EngineError, ModelError, RequestError, StokerError
from stoker.logs import _TextFormatter, describe_error
from tests.servers import COMPLETIONS, serving, serving_here, wait_until


def raised(function, *arguments):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        function(*arguments)
    return caught.value


def query(sql):
    with closing(sqlite3.connect(":memory:")) as database:
        return database.execute(sql).fetchall()


def wrapped(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        raise StokerError(f"The store cannot be used: {error}") from None


@pytest.mark.parametrize(
    ("error", "description"),
    [
        (KeyError("Zebra"), "KeyError"),
        (RequestError("Zebra"), "RequestError"),
        (OSError("Zebra"), "OSError"),
        (OSError(28, "Zebra", "/data"), "OSError: /data: No space left on device"),
        (MemoryError("Unable to allocate 8 GiB"), "MemoryError: Unable to allocate 8 GiB"),
        (EngineError("the model's logits are not finite"), "EngineError: the model's logits are not finite"),
        (EngineError("the processor raised KeyError('Zebra')"), "EngineError: the processor raised KeyError(..."),
        (raised(query, "select * from turns"), "OperationalError: no such table: turns"),
        (
            raised(wrapped, query, "select cast(x'5a65627261ff' as text) as reply"),
            "StokerError: The store cannot be used: Could not decode to UTF-8 column ...; caused by OperationalError",
        ),
    ],
)
def test_an_error_is_described_without_request_text(error, description):
    assert describe_error(error) == description


def test_a_field_with_spaces_or_line_breaks_is_quoted():
    record = logging.makeLogRecord({"msg": "request", "fields": {"status": 500, "cause": "a b\nc"}})
    assert _TextFormatter().format(record).endswith('request status=500 cause="a b\\nc"')


@pytest.mark.parametrize(
    ("failure", "status", "cause"),
    [
        (StokerError("The disk is full"), 500, "StokerError: The disk is full"),
        (ModelError("The file is gone"), 500, "ModelError: The file is gone"),
        (ValueError("Zebra"), 500, "ValueError"),
        (EngineError("It does not start", code="engine_unavailable"), 503, "EngineError: It does not start"),
        (RequestError("Zebra"), 400, None),
    ],
)
def test_a_requests_line_has_the_cause_if_the_server_is_at_fault(caplog, failure, status, cause):
    def find(*_):
        raise failure

    caplog.set_level(logging.INFO, "stoker")
    with serving_here(SimpleNamespace(find=find)) as server:
        assert server.post(COMPLETIONS, prompt="a").status_code == status
        (line,) = wait_until(lambda: [record for record in caplog.records if record.msg == "request"])
    assert (line.fields.get("cause"), line.levelname) == (cause, "ERROR" if cause else "INFO")


@pytest.mark.slow
def test_an_error_in_mid_stream_is_logged_with_its_cause(tiny, tmp_path):
    (tmp_path / "late.py").write_text("def run(logits, _, output, params): return {}['Zebra'] if output else logits")
    with serving(tmp_path, tiny, "--threads", 1, "--logit-processors", f"late={tmp_path}/late.py:run") as server:
        response = server.post(COMPLETIONS, prompt="a", ignore_eos=True, stream=True, custom_logit_processor="late")
        assert (response.status_code, "Zebra" in response.text) == (200, True)
    assert 'cause="EngineError: the logit processor late raised KeyError(..."' in server.log
    assert "Zebra" not in server.log
