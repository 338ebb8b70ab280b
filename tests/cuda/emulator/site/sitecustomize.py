"""Python imports this at start-up, so that an engine process uses the emulator too."""

from tests.cuda.emulator import install

install()
