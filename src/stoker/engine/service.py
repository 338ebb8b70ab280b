"""An engine on the wire, for one frontend after another."""

import gc
import logging
from contextlib import closing, suppress

from stoker.engine.assembly import assemble
from stoker.engine.dispatcher import Dispatcher
from stoker.options import EngineLaunch
from stoker.wire.engine_link import EngineLink, FrontendGoneError

log = logging.getLogger(__name__)


def serve(launch: EngineLaunch) -> None:
    engine, registration = assemble(launch)
    gc.freeze()
    while True:
        if not launch.supervised:
            log.info("Waiting for a frontend at %s", launch.connect)
        with suppress(FrontendGoneError), closing(EngineLink(launch.connect, launch.index, registration)) as link:
            dispatcher = Dispatcher(engine, launch.index, link.send)
            while True:
                dispatcher.turn(link.receive(wait_ms=dispatcher.wait_ms))
        engine.abort(list(engine.live))
