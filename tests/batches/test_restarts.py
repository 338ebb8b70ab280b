"""Stored batches across kills, between servers, and between releases."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import openai
import pytest

import stoker
from stoker.batches.store import VERSION, BatchStore
from stoker.errors import StokerError
from tests.adapters import write_seeded
from tests.batches.clients import ENDLESS, QUICK, results, start, wait
from tests.servers import COMPLETIONS, Clients, engine_processes, serving, serving_here, suspended, wait_until


def texts(clients, batch):
    found = results(clients, batch.output_file_id)
    return [(one["custom_id"], one["response"]["body"]["choices"][0]["text"]) for one in found]


def test_a_batch_goes_on_after_a_kill_and_a_shutdown_but_only_with_its_model(tiny, home, tmp_path):
    bodies = [QUICK | {"prompt": f"a {index}"} for index in range(5)]

    def server_with(limit, model=tiny):
        """A restart refills the key's allowance, so a server with a `limit` of 1 answers one request."""
        (tmp_path / "keys.toml").write_text(f"[keys.ann]\nkey = 'ann'\nmax_running = 1\ntokens_per_minute = {limit}")
        return serving(tmp_path, model, "--threads", 1, "--config", tmp_path / "keys.toml", key="admin")

    with server_with(1) as server, closing(Clients(server.url, "ann")) as ann:
        batch, endless = start(ann, bodies), start(server, [ENDLESS])
        wait(ann, batch, lambda batch: batch.request_counts.completed)
        server.process.kill()
    output = home / "data/batches/jobs" / batch.id / "results"
    first_line = output.read_bytes()
    output.write_bytes(first_line + first_line[:30])

    with server_with(1, shutil.copytree(tiny, tmp_path / "other")) as server:
        wait_until(lambda: server.log.count("waits for a server of tiny") == 2)
    with server_with(1) as server:
        wait_until(lambda: output.read_bytes().count(b"\n") == 2)  # No request is needed to start it.
        wait_until(lambda: server.metric("requests_running"))

    with server_with(10**6) as server, closing(Clients(server.url, "ann")) as ann:
        batch = wait(ann, batch)
        direct = [server.post(COMPLETIONS, **body).json()["choices"][0]["text"] for body in bodies]
        assert texts(ann, batch) == [(f"r{index}", text) for index, text in enumerate(direct)]
        assert ann.client.files.content(batch.output_file_id).content.startswith(first_line)
        assert not hasattr(batch, "stoker")  # The weights were the same, so there is no warning.
        wait_until(lambda: not output.parent.exists())
        endless = server.client.batches.retrieve(endless.id)  # The shutdown did not fail the request in flight.
        assert (endless.status, endless.request_counts.failed) == ("in_progress", 0)


def test_a_batch_may_use_several_models_and_fails_if_one_is_unknown_or_cannot_load(tiny, home, tmp_path):
    other, lost = (shutil.copytree(tiny, tmp_path / name) for name in ("other", "lost"))
    with serving(tmp_path, tiny, other, lost, "--threads", 1, "--context", 64, faulty=True) as server:
        (error,) = start(server, [QUICK | {"model": name} for name in ("tiny", "owl")]).errors.data
        assert (error.line, error.code) == (2, "model_not_found")
        batch = wait(server, start(server, [QUICK | {"model": name} for name in ("tiny", "other")]))
        assert [one["response"]["body"]["model"] for one in results(server, batch.output_file_id)] == ["tiny", "other"]
        server.post("/v1/models/unload", model="lost")
        shutil.rmtree(lost)
        batch = wait(server, start(server, [QUICK | {"model": "lost"}] * 99))
        assert (batch.status, batch.errors.data[0].code) == ("failed", "model_load_failed")


@pytest.fixture(scope="module")
def pipeline(tiny):
    with stoker.load(tiny, threads=1, context=512) as model:
        yield model._pipeline


def test_a_batch_waits_for_an_adapter_that_is_unloaded_while_it_runs(tiny, home, tmp_path, caplog):
    adapter = write_seeded(tmp_path / "red", tiny)
    with stoker.load(tiny, threads=1, lora={"red": adapter}) as model, serving_here(model._pipeline) as server:
        with suspended(engine_processes()):
            batch = start(server, [QUICK | {"model": "red"}] * 40)
            wait_until(lambda: list(home.glob("data/batches/jobs/*/results")))
            server.post("/v1/unload_lora_adapter", lora_name="red")
        wait_until(lambda: "waits for a server of red" in caplog.text)
        server.post("/v1/load_lora_adapter", lora_name="red", lora_path=str(adapter))
        batch = wait(server, batch)
        assert (batch.model, batch.request_counts.completed) == ("red", 40)


def test_one_of_two_servers_runs_a_batch_and_the_other_takes_over(tiny, pipeline, home, tmp_path):
    with serving(tmp_path, tiny, "--threads", 1, "--context", 512) as first, serving_here(pipeline) as second:
        with suspended(first.engines):
            batch = start(first, [QUICK] * 3)
            wait_until(lambda: list(home.glob("data/batches/jobs/*/results")))
            second.client.batches.cancel(batch.id)
            assert wait(second, batch).status == "cancelled"

            batch = start(first, [QUICK] * 3)
            wait_until(lambda: list(home.glob(f"data/batches/jobs/{batch.id}/results")))
            assert second.client.batches.retrieve(batch.id).status == "in_progress"
            assert second.metric("requests_total", route=COMPLETIONS) == 0
            first.process.kill()
        assert wait(second, batch).request_counts.completed == 3
        assert second.metric("requests_total", route=COMPLETIONS) == 3


def test_a_version_1_store_opens_and_its_batch_goes_on(pipeline, home):
    """A server was killed when the second batch had one of its three results."""
    shutil.unpack_archive(Path(__file__).with_name("version_1.zip"), home / "data/batches")
    with serving_here(pipeline) as clients:
        interrupted, completed = clients.client.batches.list()
        assert (completed.status, completed.metadata, completed.usage.output_tokens) == ("completed", {"job": "old"}, 2)
        assert [one["custom_id"] for one in results(clients, completed.output_file_id)] == ["r0"]
        assert results(clients, completed.error_file_id)[0]["response"]["status_code"] == 400
        assert [name for name, _ in texts(clients, wait(clients, interrupted))] == ["r0", "r1", "r2"]
        assert clients.metric("requests_total", route=COMPLETIONS) == 2
        assert len(list(clients.client.files.list())) == 5


def test_a_server_tries_again_if_the_store_fails_when_it_starts(pipeline, home, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("version_1.zip"), home / "data/batches")
    sweep = BatchStore.sweep

    def fail_once(_):
        monkeypatch.setattr(BatchStore, "sweep", sweep)
        raise StokerError("database is locked")

    monkeypatch.setattr(BatchStore, "sweep", fail_once)
    monkeypatch.setattr("stoker.server.batches.service._RETRY_SECONDS", 0.01)
    with serving_here(pipeline) as clients:
        clients.client.batches.list()  # This starts them. Any further request would start them again.
        wait_until(lambda: not BatchStore().active_batches())


def test_a_batch_that_other_weights_finish_has_a_warning(tiny, home):
    shutil.unpack_archive(Path(__file__).with_name("version_1.zip"), home / "data/batches")
    with stoker.load(tiny, threads=1, context=64, weights="bf16") as model, serving_here(model._pipeline) as clients:
        interrupted, completed = clients.client.batches.list()
        (warning,) = wait(clients, interrupted).stoker["warnings"]
        assert (warning["code"], hasattr(completed, "stoker")) == ("model_changed", False)


def test_a_newer_store_is_refused_and_kept(pipeline, home):
    shutil.unpack_archive(Path(__file__).with_name("version_1.zip"), home / "data/batches")
    with closing(sqlite3.connect(home / "data/batches/batches.sqlite3")) as db:
        db.execute(f"PRAGMA user_version = {VERSION + 1}")

    def contents():
        return {file: file.read_bytes() for file in home.glob("data/batches/**/*") if file.is_file()}

    before = contents()
    with serving_here(pipeline) as clients:
        for call in (clients.client.batches.list, lambda: start(clients, [QUICK])):
            with pytest.raises(openai.InternalServerError, match=f"format version {VERSION + 1}.*Upgrade Stoker"):
                call()
        assert clients.post(COMPLETIONS, **QUICK).status_code == 200
    assert contents() == before
