"""The engine's part in disaggregated prefill."""

from concurrent.futures import Future
from dataclasses import dataclass

from stoker.checks import require
from stoker.engine.kv_cache.prefix_cache import PrefixCache
from stoker.engine.kv_cache.transfer import KVBlocks, KVTransferServer, fetch
from stoker.engine.scheduling.sequence import Sequence
from stoker.options import BOOTSTRAP_PORT
from stoker.protocol.request import GenerationRequest
from stoker.runtimes.base import Runtime

_EXPORT_SLACK = 1 << 20  # An exported block may be a little larger than it is in memory.


@dataclass
class Disaggregation:
    """A prefill engine, which has a `server`, computes and serves KV blocks. Others fetch them before scheduling."""

    fingerprint: str = ""
    server: KVTransferServer | None = None
    default_port: int = BOOTSTRAP_PORT

    def for_this_role(self, request: GenerationRequest) -> GenerationRequest:
        """Returns the part of the request that this engine computes, or raises RequestError."""
        if request.kv_transfer is None:
            return request
        if self.server:
            return request.prefill_only(request.rid)
        require(request.kv_transfer.host, "kv_transfer", "needs the host of a prefill engine")
        return request

    def open(self, request: GenerationRequest) -> None:
        if request.kv_transfer and self.server:
            self.server.publish(request.kv_transfer.transfer_id, None)

    def fetch(self, sequence: Sequence, cache: PrefixCache, runtime: Runtime) -> Future[KVBlocks] | None:
        """Starts to fetch the blocks that the cache lacks. Returns None if there is nothing to wait for."""
        transfer = sequence.request.kv_transfer
        if transfer is None or self.server or not self.fingerprint:
            return None
        block = runtime.capabilities.block_tokens
        held = cache.match_prefix(sequence.cache_handle, sequence.logits_start) // block
        wanted = sequence.logits_start // block
        if held == wanted:
            return None
        keys = [cache.key(sequence.cache_handle, index) for index in range(wanted)]
        address = (transfer.host or "", transfer.port or self.default_port)
        max_block_bytes = 2 * runtime.cost(block) + _EXPORT_SLACK
        return fetch(address, transfer.transfer_id, keys, held, self.fingerprint, max_block_bytes)

    def close(self, sequence: Sequence, cache: PrefixCache) -> None:
        """Serves the blocks of a finished sequence. It must not have released them yet."""
        if sequence.request.kv_transfer and self.server:
            self.server.publish(sequence.request.kv_transfer.transfer_id, cache.export(sequence.cache_handle))
