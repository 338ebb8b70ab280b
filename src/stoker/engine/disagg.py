"""An engine's part where one prefills a request and another decodes it."""

from concurrent.futures import Future

from msgspec.structs import replace

from stoker.engine.kv_cache import transfer
from stoker.engine.kv_cache.blocks import KVBlocks
from stoker.engine.kv_cache.prefix_cache import PrefixCache
from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.serving.refusals import require
from stoker.options import BOOTSTRAP_PORT
from stoker.runtimes.base import Runtime
from stoker.wire.messages import GenerateRequest, SamplingParams

_PAGE_SLACK = 1 << 20  # an export may be a little larger than the state


class Split:
    """With `rooms`, a request that names a room is only prefilled. Without, its pages are fetched first."""

    def __init__(
        self, fingerprint: str = "", rooms: transfer.KVTransferServer | None = None, default_port: int = BOOTSTRAP_PORT
    ) -> None:
        self._fingerprint = fingerprint
        self._rooms = rooms
        self._default_port = default_port
        self._meetings: dict[str, tuple[tuple[str, int], int]] = {}  # the address and the room, by request

    def own_part(self, request: GenerateRequest) -> GenerateRequest:
        """Raises RequestError."""
        if (room := request.bootstrap_room) is None:
            require(not request.bootstrap_host, "bootstrap_host", "needs a bootstrap_room")
            return request
        require(0 <= room < 2**64, "bootstrap_room", "must be a number of 64 bits")
        require(0 <= (request.bootstrap_port or 0) < 2**16, "bootstrap_port", "must be a port")
        if self._rooms is None:
            require(bool(request.bootstrap_host), "bootstrap_room", "needs a bootstrap_host")
            return request
        params = SamplingParams(max_new_tokens=0, custom_params=request.sampling_params.custom_params)
        return replace(request, sampling_params=params, return_logprob=False, return_hidden_states=False)

    def open(self, rid: str, request: GenerateRequest) -> None:
        if (room := request.bootstrap_room) is not None:
            self._meetings[rid] = (request.bootstrap_host or "", request.bootstrap_port or self._default_port), room
            if self._rooms is not None:
                self._rooms.open(room)

    def fetch(self, sequence: Sequence, cache: PrefixCache, runtime: Runtime) -> Future[KVBlocks] | None:
        """None if there is nothing to wait for."""
        if self._rooms is not None or sequence.rid not in self._meetings:
            return None
        branch, tokens, block = sequence.branch, sequence.tokens, runtime.capabilities.block_tokens
        held, wanted = cache.reach(branch, tokens, sequence.first_wanted) // block, sequence.first_wanted // block
        if held == wanted or not self._fingerprint:
            return None
        keys = [cache.key(branch, tokens, index) for index in range(wanted)]
        largest = 2 * runtime.cost(block) + _PAGE_SLACK
        return transfer.fetch(*self._meetings[sequence.rid], keys, held, self._fingerprint, largest)

    def close(self, sequence: Sequence, cache: PrefixCache) -> None:
        """The sequence has ended, and still holds its blocks."""
        if (meeting := self._meetings.pop(sequence.rid, None)) and self._rooms is not None:
            self._rooms.fill(meeting[1], cache.export(sequence.branch))
