"""One life of one engine, as the frontend knows it."""

import time

from stoker.generation.engines.watchdog import Watchdog
from stoker.wire.control import EngineState
from stoker.wire.gate import Visit
from stoker.wire.handshake import Offer, Registration

THREAD_PREFIX = "stoker-engines"


class Peer:
    def __init__(self, link: Visit, registration: Registration) -> None:
        self.link = link
        self.rank = link.index
        self.registration = registration
        self.offer: Offer | None = registration.stoker or None  # None for an engine that is not Stoker's
        self.joined = time.monotonic()
        self.watchdog = Watchdog()
        self.state = EngineState()
        self.state_due = False

    @property
    def serves(self) -> bool:
        """It takes whole requests, and not only their prompts."""
        return self.offer is None or self.offer.role != "prefill"
