"""After how many checks a silent process counts as hung."""

import itertools
import signal
import subprocess

import psutil
import pytest

from stoker.engine_client import watchdog
from tests.servers import wait_until


def checks_until_hang(pid):
    dog = watchdog.Watchdog()
    return next(count for count in itertools.count() if dog.finds_hang(pid))


def test_a_stopped_process_is_given_up_on_long_before_one_that_waits():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"!")
        process.stdout.read(1)
        waiting = checks_until_hang(process.pid)
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: watchdog.is_stopped(process.pid))
        stopped = checks_until_hang(process.pid)
        process.kill()
    assert (stopped, waiting) == (5, 60)


@pytest.mark.parametrize(
    ("status", "cpu_per_check"),
    [(psutil.STATUS_DISK_SLEEP, 0), (psutil.STATUS_RUNNING, 1), (psutil.STATUS_SLEEPING, 0.001)],
    ids=["waits for a disk", "computes", "polls a file lock"],
)
def test_a_process_that_is_at_work_gets_the_longest_time(monkeypatch, status, cpu_per_check):
    cpu_seconds = itertools.count(0, cpu_per_check)
    monkeypatch.setattr(watchdog, "_observe", lambda _pid: (status, next(cpu_seconds)))
    assert checks_until_hang(1) == 299
