"""Fuzzes one of Stoker's parsers with atheris. Other arguments go to libFuzzer, such as -max_total_time=60."""

import argparse
import logging
import os
import random
import resource
import sys
import tempfile
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

import atheris

# atheris cannot instrument a module through the loader of an editable install, so the standard finder goes first.
sys.meta_path.insert(0, PathFinder)
with atheris.instrument_imports(include=["stoker"]):
    from tests.fuzz.target import mutate_document
    from tests.fuzz.targets import TARGETS

MAX_MEMORY = 1 << 30
MAX_SECONDS = 10  # for one input


def fuzz(name, flags, folder):
    os.environ["STOKER_HOME"] = str(folder / "home")
    logging.disable()
    target = TARGETS[name](folder)
    (corpus := folder / "corpus").mkdir()
    for index, seed in enumerate(target.seeds):
        (corpus / str(index)).write_bytes(seed)
    if target.words:
        (words := folder / "words").write_text(
            "".join('"\\x' + w.hex(" ").replace(" ", "\\x") + '"\n' for w in target.words)
        )
        flags = [f"-dict={words}", *flags]

    def mutate(data, max_size, seed):
        if target.codec and seed % 4:
            with suppress(ValueError, TypeError, OverflowError, RecursionError, MemoryError):
                return mutate_document(target.codec, data, random.Random(seed))[:max_size]
        return atheris.Mutate(data, max_size)

    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))  # A huge allocation raises MemoryError.
    length = 64 + 2 * max(map(len, target.seeds))
    defaults = [f"-timeout={MAX_SECONDS}", f"-max_len={length}", "-len_control=0", "-reload=0", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *defaults, *flags, str(corpus)], target.check, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if child := os.fork():  # libFuzzer ends its process without running any clean-up.
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        fuzz(arguments.target, flags, Path(folder))


main()
