"""A frontend that listens, and engines that are not Stoker's."""

import socket
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import zmq
from msgspec import msgpack

import stoker
from stoker.engine_client import supervisor
from stoker.engine_client.compat import find_unsupported
from stoker.protocol.engine import EngineInfo, EngineSpec, Forget
from stoker.protocol.request import GenerationRequest
from tests.engine_client.foreign import ForeignEngine
from tests.engine_client.frontends import listening, model_over
from tests.servers import wait_until

RID, IDS, PARAMS, TOP_LOGPROBS, CUSTOM = 1, 4, 5, 8, 20  # positions in the wire's arrays
ABORT = b"\x01"
A, B, C = 70, 71, 72


@pytest.fixture
def engines(tiny):
    with listening(tiny) as engines:
        yield engines


@pytest.fixture
def connect(engines):
    with ExitStack() as stack:
        yield lambda *index, **keys: stack.enter_context(closing(ForeignEngine(engines.address, *index, **keys)))


@pytest.fixture
def engine(connect):
    return connect()


@pytest.fixture
def model(engines, engine):
    return model_over(engines)


def test_a_reply_is_served_and_its_stop_token_is_hidden(model, engine):
    completion = model.complete([5, 6], max_tokens=9, stop_token_ids=[C])
    added = engine.read()
    assert (added[IDS], added[PARAMS][0], added[PARAMS][CUSTOM], model.context) == ([5, 6], 9, None, 512)
    engine.send_output(added[RID], [A])
    engine.send_output(added[RID], [B, C], "stop", total=3)
    reply = completion.result()
    assert (reply.text, reply.finish_reason, reply.usage.completion_tokens) == (model.detokenize([A, B]), "stop", 3)


def test_cancelling_and_stop_strings_do_not_wait_for_the_engine(model, engine, engines):
    cancelled = model.complete([5])
    rid = engine.read()[RID]
    cancelled.cancel()
    assert (cancelled.result().finish_reason, engine.read(ABORT)) == ("aborted", [rid])
    stopped = model.complete([5], stop=model.detokenize([B]))
    rid = engine.read()[RID]
    engine.send_output(rid, [A, B])
    assert (stopped.result().finish_reason, engine.read(ABORT)) == ("stop", [rid])
    engines.forget(Forget([5]))
    assert engines.state().computed_tokens == 0
    model.complete([6])
    assert engine.read()[IDS] == [6]  # No CONTROL message came before it.


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("cache_salt", {"cache_salt": "mine"}),
        ("priority", {"priority": "background"}),
        ("top_logprobs", {"logprobs": True, "top_logprobs": 1}),
        ("echo", {"logprobs": True, "echo": True}),
        ("stop_token_ids", {"stop_token_ids": [A], "ignore_eos": True}),
        ("repeat_last_n", {"repeat_last_n": 64, "repetition_penalty": 1.1}),
        ("dry_multiplier", {"dry_multiplier": 0.8}),
        ("bad_words", {"bad_words": ["a"]}),
        ("typical_p", {"typical_p": 0.9}),
    ],
)
def test_an_unsupported_field_is_refused_by_name(model, engine, name, keywords):
    with pytest.raises(stoker.RequestError, match=name) as caught:
        model.complete([5], **keywords).result()
    assert (caught.value.param, caught.value.code, engine.has_input()) == (name, "unsupported_parameter", False)


def test_a_sampler_that_is_off_needs_no_support(model, engine):
    off = {"bad_words": [], "top_n_sigma": 0, "typical_p": 1, "dry_base": 2, "xtc_threshold": 0.3}
    windows = [{"repeat_last_n": 64}, {"repeat_last_n": 0, "repetition_penalty": 1.1}]
    completions = [model.complete([5], **off, **window) for window in windows]
    assert [engine.read()[IDS] for _ in completions] == [[5], [5]]


def test_an_older_stoker_engine_gets_no_sampler_field_that_it_would_ignore():
    one = GenerationRequest(rid="a", prompt_ids=[5], sampler={"tfs_z": 0.9})
    assert [found.param for found in find_unsupported(one, EngineSpec(info=EngineInfo()))] == ["tfs_z"]
    assert not any(find_unsupported(one, EngineSpec(info=EngineInfo(sampler_fields=["tfs_z"]))))


def test_a_request_goes_to_an_engine_that_supports_it(model, engines, connect):
    capable = connect(1, capabilities={"output_columns": ["output_top_logprobs_val"], "max_top_logprobs": 3})
    wait_until(lambda: 1 in engines.loads)
    completions = [model.complete([5], logprobs=True, top_logprobs=3) for _ in range(3)]
    assert [capable.read()[TOP_LOGPROBS] for _ in completions] == [3, 3, 3]
    with pytest.raises(stoker.RequestError, match="top_logprobs"):
        model.complete([5], logprobs=True, top_logprobs=4).result()


@pytest.mark.parametrize("ending", ["marker", "dropped connection"])
def test_a_request_waits_for_its_engine_to_rejoin(model, engines, engine, connect, ending):
    plain = model.complete([5], max_tokens=3)
    penalized = model.complete([6], presence_penalty=1)
    for completion in (plain, penalized):
        engine.send_output(engine.read()[RID], [A])
        next(completion)
    if ending == "marker":
        engine.send(b"ENGINE_CORE_DEAD")
    else:
        engine.close()
    wait_until(lambda: not engines.alive)
    with pytest.raises(stoker.EngineError, match="No engine"):
        model.complete([5])
    engine = connect()
    added = engine.read()
    assert (added[IDS], added[PARAMS][0], added[PARAMS][CUSTOM]) == ([5, A], 2, None)
    engine.send_output(added[RID], [B, C], "length")
    assert (list(plain.tokens()), engines.restarts) == ([A, B, C], 1)
    with pytest.raises(stoker.EngineError, match="presence_penalty"):
        penalized.result()


def test_a_request_fails_if_no_engine_rejoins(model, engine, monkeypatch):
    monkeypatch.setattr(supervisor, "_REJOIN_TIMEOUT", 0)
    completion = model.complete([5])
    engine.close()
    with pytest.raises(stoker.EngineError, match="No engine"):
        completion.result()


@pytest.mark.parametrize(
    ("others", "expected"), [(["other", "same"], "same"), (["other"], None), (["inexact"], None), (["foreign"], None)]
)
def test_a_reply_has_a_fingerprint_only_if_it_resumes_on_an_exact_engine_with_the_same(
    engines, connect, others, expected
):
    def join(index, kind):
        info = {"fingerprint": "other" if kind == "other" else "same", "vocab_size": engines._registry._vocab_size}
        info["features"] = ["generate"] if kind == "inexact" else ["generate", "exact"]
        return connect(index) if kind == "foreign" else connect(index, stoker=info)

    first = join(0, "same")
    completion = model_over(engines).complete([5], max_tokens=2)
    rid = first.read()[RID]
    first.send_output(rid, [A])
    assert next(completion.frames()).system_fingerprint == "same"
    *_, successor = [join(index, kind) for index, kind in enumerate(others, 1)]
    wait_until(lambda: len(engines.loads) == len(others) + 1)
    first.close()
    successor.send_output(successor.read()[RID], [B], "length")
    reply = completion.result()
    assert (reply.token_ids, reply.system_fingerprint) == ([A, B], expected)


def test_a_reply_does_not_resume_on_other_weights(engines, connect):
    def connect_with(weights):
        return connect(stoker={"weights": weights, "vocab_size": engines._registry._vocab_size})

    engine = connect_with("old")
    model = model_over(engines)
    begun, waiting = model.complete([5]), model.complete([6])
    engine.send_output(engine.read()[RID], [A])
    next(begun)
    engine.close()
    engine = connect_with("new")
    engine.send_output(engine.read()[RID], [B], "length")
    assert list(waiting) == [B]
    with pytest.raises(stoker.EngineError, match="its weights"):
        begun.result()


def send_batch(engine, rows):
    """Sends final rows, each given as its request's id, token ids and finish details."""
    rids, tokens, details = zip(*rows, strict=True)
    count = len(rows)
    columns = [rids, tokens, ["stop"] * count, [1] * count, list(map(len, tokens)), [0] * count, [], []]
    engine.send(msgpack.encode(["BatchTokenIDOutSlim", *columns, 0, 0, 0, 0, 0, details]))


@pytest.mark.parametrize(("tokens", "details"), [([-1], None), ([2**32], None), ([A], {"speculation": 3})])
def test_a_malformed_row_spares_its_batch_and_the_model(model, engine, tokens, details):
    bad, healthy = model.complete([5] * 31), model.complete([6])  # The bad token would complete a KV block.
    send_batch(engine, [(engine.read()[RID], tokens, details), (engine.read()[RID], [A, B], {"type": "stop"})])
    with pytest.raises(stoker.EngineError, match="output"):
        bad.result()
    assert healthy.result().text == model.detokenize([A, B])  # With details but no match, no token is hidden.
    later = model.complete([7])
    engine.send_output(engine.read()[RID], [A], "length")
    assert list(later) == [A]


def test_malformed_output_fails_only_the_requests_that_it_names(model, engine):
    completions = [model.complete([5]) for _ in range(4)]
    healthy, uneven, mistyped, skipping = (engine.read()[RID] for _ in completions)
    for message in [
        None,
        ["BatchTokenIDOutSlim"],
        ["BatchTokenIDOutSlim", [], [[A]], [""], [1], [1], [0], [[]], [[]]],
        ["BatchTokenIDOutSlim", [uneven], [[A], [B]], [""], [1], [1], [0], [[]], [[]]],
        ["BatchTokenIDOutSlim", [mistyped], [[A]], [None], [1], [1], [0], [[]], [[]]],
        ["GetInternalStateReqOutput", None, None, {"running": 3}],
        ["ControlReplySlim", 1, True, None, 0],
    ]:
        engine.send(msgpack.encode(message))
    for frame in (b"", b"\xc1", b"\x91" * 100_000):
        engine.send(frame)
    engine.send_output("unknown", [A], "stop")
    engine.send_output(skipping, [B], total=2)
    engine.send_output(healthy, [A], "length")
    assert list(completions[0]) == [A]
    for completion in completions[1:]:
        with pytest.raises(stoker.EngineError, match="output"):
            completion.result()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"instance_id": "org/another"}, "it serves 'org/another'"),
        ({"instance_id": "copy", "stoker": {"weights": "0" * 32}}, "it serves 'copy'"),
        ({"stoker": {"vocab_size": 7}}, "its vocabulary has 7 tokens"),
        ({"max_model_len": 100}, "its context is 100 tokens"),
        ({"max_model_len": "long"}, "its registration does not decode"),
    ],
)
def test_a_mismatched_engine_is_refused(model, engines, connect, caplog, keys, reason):
    connect(1, **keys)
    wait_until(lambda: f"Refused engine 1: {reason}" in caplog.text)
    assert engines.loads == {0: 0}


def test_a_second_engine_with_the_same_index_waits_for_the_first_to_leave(model, engine, connect, caplog):
    second = connect()
    wait_until(lambda: "another has that index" in caplog.text)
    completion = model.complete([5])
    rid = engine.read()[RID]
    engine.close()
    assert second.read()[RID] == rid
    second.send_output(rid, [A], "length")
    assert list(completion) == [A]


def test_bad_greetings_do_not_block_other_engines(engines, connect):
    with zmq.Context() as context:
        for identity, greeting in [(b"long name", {"status": "HELLO"}), (b"\1\0", 5), (b"\2\0", {"status": "HELLO"})]:
            with context.socket(zmq.DEALER) as client:
                client.identity = identity
                client.connect(engines.address)
                client.send(msgpack.encode(greeting))
    connect(2)
    assert engines.connect().context == 512


def test_socket_files_are_neither_taken_over_nor_left_behind(tiny):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        with listening(tiny, f"ipc://{folder}/a") as engines, closing(ForeignEngine(engines.address)):
            with pytest.raises(stoker.EngineError, match="in use"), listening(tiny, engines.address):
                pass
            engines.connect()
        wait_until(lambda: not list(Path(folder).iterdir()))


def test_a_socket_file_that_is_removed_is_bound_again(tiny, monkeypatch):
    monkeypatch.setattr(supervisor, "CHECK_SECONDS", 0.02)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, listening(tiny, f"ipc://{folder}/a") as engines:
        Path(folder, "a").unlink()
        with closing(ForeignEngine(engines.address)):
            assert engines.connect().context == 512


@pytest.mark.parametrize("address", ["127.0.0.1:5", "tcp://127.0.0.1", "tcp://127.0.0.1:70000", "ipc://", "taken"])
def test_an_unusable_address_raises_an_engine_error(tiny, address):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}" if address == "taken" else address
        with pytest.raises(stoker.EngineError, match="cannot listen for engines at"), listening(tiny, address):
            pass
