"""Measures how much one busy process slows decoding. On N cores, a fair share is N / (N + 1) of full speed."""

import argparse
import subprocess
import sys
from statistics import median

from benchmarks.served import Served
from stoker.hardware import default_threads
from stoker.models.hub.locate import locate
from stoker.models.reader import open_checkpoint
from stoker.workloads import WORKLOADS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    vocab_size, decode = open_checkpoint(locate(model).path).vocab_size, WORKLOADS["decode"]
    alone, beside = [], []
    with Served(model, "--speculate", "off") as server:
        for repeat in range(7):
            alone.append(decode.measure(server.generate, vocab_size, repeat))
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
                try:
                    beside.append(decode.measure(server.generate, vocab_size, repeat))
                finally:
                    neighbour.kill()
    threads = default_threads()
    print(
        f"{median(alone):.1f} tokens/s alone, {median(beside):.1f} beside a busy process: "
        f"{median(beside) / median(alone):.0%} of the speed, where a fair share is {threads / (threads + 1):.0%}"
    )


if __name__ == "__main__":
    main()
