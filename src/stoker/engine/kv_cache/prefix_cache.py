"""The prefix cache: a radix tree with one node for each KV block, backed by the disk cache.

A node's key is a hash chained from its parent's, so the tree finds a child with one dictionary look-up however large
it grows.

A request that scores the end of its prompt has only a few new tokens, so sharing only whole blocks would multiply its
work. It leaves a partial block, which ends where its scoring starts, and the other continuations of its context resume
there. A partial block is a leaf, is never pinned, and is not written to disk. If the runtime can truncate, such a
request also resumes inside the block in which its context departs from that of the previous one.
"""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from stoker.block_files import MediaRun, extend_keys
from stoker.engine.kv_cache.disk import DiskCache
from stoker.engine.kv_cache.transfer import KVBlocks
from stoker.protocol.engine import Forget
from stoker.protocol.prefixes import common_length
from stoker.runtimes.base import Runtime, State

log = logging.getLogger(__name__)

_SNAPSHOT_SPACING = 256
_PROMPT_TAIL = 128  # Templates rewrite the end of a prompt in the next turn, and users edit it.
_REPLY_SPACING_BLOCKS = 2  # A reply may come back with other white space, or with its tool calls written differently.
_REPLY_BYTES = 128 << 20  # This bounds one reply's snapshots, which are all written to disk when it ends.
_MIN_REPLY_SNAPSHOTS = 2
_SNAPSHOT_MEMORY_DIVISOR = 3  # Snapshots get at most a third of the memory.
_MIN_SNAPSHOTS = 3 + _MIN_REPLY_SNAPSHOTS  # A prompt's last three, and those of its reply.
_RESTORE_BYTES = 128 << 20  # This limit per step keeps the engine responsive while it loads a long prefix.
_RESTORE_DIVISOR = 32  # The limit is divided by this while other sequences decode.


def snapshot_positions(prompt: list[int], end_tokens: frozenset[int], block: int) -> set[int]:
    """Returns the block boundaries at which a later prompt is likely to diverge from this one.

    They lie near the prompt's end and at the ends of messages: the first, the last, and a spaced choice of the others.
    """
    ends = [position + 1 for position, token in enumerate(prompt) if token in end_tokens]
    spaced = ends[:1]
    for end in ends:
        if end - spaced[-1] >= _SNAPSHOT_SPACING:
            spaced.append(end)
    # The last block may end inside the generation prompt, which the next turn rewrites. Half a block earlier is safe.
    tails = (_PROMPT_TAIL, block // 2, 1)
    lengths = [*spaced, *ends[-1:], *(len(prompt) - tail for tail in tails)]
    return {length // block * block for length in lengths if length >= block}


@dataclass(slots=True, eq=False)
class _Node:
    key: bytes
    parent: "_Node | None"
    length: int
    state: State  # for the whole prefix
    children: int = 0  # whole blocks only
    partials: "set[_Node]" = field(default_factory=set)  # the partial blocks that follow it
    users: int = 0
    newest_scored_child: bytes = b""  # the key of the last child that a scoring request added
    tokens: list[int] | None = None  # the block's tokens, if a scoring request added it


@dataclass(slots=True)
class CacheHandle:
    """One sequence's path in the tree.

    If the runtime cannot truncate a state, snapshots are kept at the lengths in `snapshot_at`, at the newest block, and
    at regular intervals in the last part of the reply.
    """

    tokens: list[int]  # This is the sequence's own list, which grows.
    salt: str
    media: Sequence[MediaRun] = ()
    prompt_length: int = 0
    partial_end: int = 0  # the end of a partial block that it has yet to take or publish, or 0
    received: KVBlocks | None = None  # Blocks from another engine are read in place of the disk cache.
    snapshot_at: set[int] = field(default_factory=set)
    keys: list[bytes] = field(default_factory=list)
    pinned: list[_Node] = field(default_factory=list)
    recent_snapshots: list[_Node] = field(default_factory=list)  # those that are not in `snapshot_at`, oldest first


class PrefixCache:
    def __init__(self, runtime: Runtime, disk: DiskCache | None = None) -> None:
        self._runtime = runtime
        self.disk = disk
        self._block = runtime.capabilities.block_tokens
        self._nodes: dict[bytes, _Node] = {}
        # These unpinned nodes are in LRU order. A path is released from its tip, so the first node is a leaf.
        self._idle: OrderedDict[bytes, _Node] = OrderedDict()
        self._snapshots: OrderedDict[bytes, _Node] = OrderedDict()
        snapshot_memory = runtime.capabilities.memory // _SNAPSHOT_MEMORY_DIVISOR
        snapshot_cost = max(1, runtime.cost(0))
        self._max_snapshots = max(_MIN_SNAPSHOTS, snapshot_memory // snapshot_cost)
        # One reply must leave room for the snapshots of prompts.
        self._max_recent = max(_MIN_REPLY_SNAPSHOTS, min(_REPLY_BYTES, snapshot_memory // 2) // snapshot_cost)

    @property
    def blocks(self) -> int:
        return len(self._nodes)

    @property
    def pinned_blocks(self) -> int:
        return len(self._nodes) - len(self._idle)

    def key(self, handle: CacheHandle, index: int) -> bytes:
        if index >= len(handle.keys):
            extend_keys(handle.keys, index + 1, handle.tokens, handle.salt, handle.media, self._block)
        return handle.keys[index]

    def partial_key(self, handle: CacheHandle) -> bytes:
        end = handle.partial_end
        if count := end // self._block:
            self.key(handle, count - 1)
        keys = handle.keys[:count]
        extend_keys(keys, count + 1, handle.tokens[:end], handle.salt, handle.media, self._block)
        return keys[-1] + b"%d" % end

    def match_prefix(self, handle: CacheHandle, limit: int) -> int:
        """Returns the longest resumable prefix in memory, up to `limit`, or 0 if none is longer than the pinned one."""
        return self._match(handle, limit)[1]

    def _match(self, handle: CacheHandle, limit: int) -> tuple[_Node | None, int]:
        """Also returns the node that holds the prefix."""
        longest = last = None
        for index in range(len(handle.pinned), limit // self._block):
            if (node := self._nodes.get(self.key(handle, index))) is None:
                break
            last = node
            longest = node if self._resumable(node) else longest
        if 0 < handle.partial_end <= limit:
            if node := self._nodes.get(self.partial_key(handle)):
                return node, node.length
            if last and (inside := self._match_inside_block(handle, last)):
                return inside
        if last and last is not longest:
            handle.snapshot_at.add(last.length)  # Two prompts diverge here, so later ones probably will.
        return longest, longest.length if longest else 0

    def _match_inside_block(self, handle: CacheHandle, parent: _Node) -> tuple[_Node, int] | None:
        """Returns a child that begins with some of the sequence's next tokens, and the length up to their end.

        Only the newest child is tried: contexts with one instruction all begin this block with that instruction's end.
        """
        child = self._nodes.get(parent.newest_scored_child)
        if not (child and child.tokens) or handle.media:
            return None
        store, index = handle.received or self.disk, parent.length // self._block
        if store and index < handle.partial_end // self._block and store.has(self.key(handle, index), resumable=True):
            return None  # Stored blocks are loaded only after a whole block.
        own = handle.tokens[parent.length : min(handle.partial_end, parent.length + self._block - 1)]
        common = common_length(own, child.tokens)
        return (child, parent.length + common) if common else None

    def acquire(self, handle: CacheHandle, limit: int) -> tuple[State, int]:
        """Pins the longest prefix in memory, up to `limit`. Returns a new state for it, and its length."""
        tip, length = self._match(handle, limit)
        if tip is None:
            return self._runtime.new_state(), 0
        for key in handle.keys[: length // self._block]:
            self._pin(handle, self._nodes[key])
        if tip.key in self._snapshots:
            self._snapshots.move_to_end(tip.key)
            handle.snapshot_at.add(length)  # Its file then counts as used.
        return self._runtime.share(tip.state, length), length

    def offload_pinned(self, handle: CacheHandle) -> None:
        """Writes again any pinned block that the disk cache has lost."""
        for node in handle.pinned:
            self._offload(node)

    def match_stored(self, handle: CacheHandle, limit: int) -> int:
        """Like `match_prefix`, for the disk cache or received blocks."""
        longest = 0
        if store := handle.received or self.disk:
            for index in range(len(handle.pinned), limit // self._block):
                key = self.key(handle, index)
                if store.has(key, resumable=True):
                    longest = (index + 1) * self._block
                elif not store.has(key, resumable=False):
                    break
        return longest

    def restore(self, handle: CacheHandle, state: State, target: int, alone: bool) -> tuple[int, bool]:
        """Loads stored blocks into the state, towards `target`. Returns its length, and False if one was damaged."""
        store = handle.received or self.disk
        assert store
        length = len(handle.pinned) * self._block
        budget = _RESTORE_BYTES / (1 if alone else _RESTORE_DIVISOR)
        intact = True
        while intact and length < target and budget > 0:
            key = handle.keys[length // self._block]
            data = None if length + self._block == target else store.read(key, resumable=False)
            data = data or store.read(key, resumable=True) or b""
            if intact := bool(data) and self._import(state, length + self._block, data):
                length += self._block
                budget -= len(data)
        if length == target and self._runtime.resumable_length(state, length) != length:
            log.warning("Ignored a stored KV block that lacks its snapshot")
            intact = False
        if not intact:
            # The later files may be damaged too, and would never be rewritten while they exist.
            store.discard(handle.keys[min(length, target - 1) // self._block : target // self._block])
        handle.snapshot_at.add(target)
        self.publish(handle, state, length)
        return length, intact

    def _import(self, state: State, length: int, data: bytes | memoryview) -> bool:
        """A checksum shows only that the data is what its writer wrote, and the writer may be another host."""
        try:
            self._runtime.import_state(state, length, data)
        except ValueError as error:
            log.warning("Ignored a malformed KV block: %s", error)
            return False
        return True

    def publish(self, handle: CacheHandle, state: State, length: int) -> None:
        """Adds and pins the blocks that a state of `length` tokens has completed since the last call."""
        blocks = range(len(handle.pinned), length // self._block)
        for index in blocks:
            key = self.key(handle, index)
            end = (index + 1) * self._block
            if (node := self._nodes.get(key)) is None:
                parent = handle.pinned[-1] if index else None
                node = self._add(handle, key, parent, end, self._runtime.share(state, end, snapshot=False))
                self._offload(node)
            self._pin(handle, node)
        # An accepted draft may have run past the block's end, but the state can still be truncated to it.
        if blocks and not self._resumable(handle.pinned[-1]):
            self._snapshot(handle, handle.pinned[-1], state)
        if 0 < handle.partial_end <= length:
            self._publish_partial(handle, state)
            handle.partial_end = 0

    def _publish_partial(self, handle: CacheHandle, state: State) -> None:
        key, end = self.partial_key(handle), handle.partial_end
        if key in self._nodes or self._runtime.resumable_length(state, end) != end:
            return
        parent = handle.pinned[end // self._block - 1] if end > self._block else None
        node = self._idle[key] = self._add(handle, key, parent, end, self._runtime.share(state, end))
        if not self._runtime.capabilities.can_truncate:
            self._snapshots[key] = node
            self._limit_snapshots()

    def release(self, handle: CacheHandle) -> None:
        for node in reversed(handle.recent_snapshots):
            self._offload(node)
        if self.disk and handle.pinned:
            # The snapshots of earlier turns must age, or they would push a long conversation's end off the disk.
            used = handle.snapshot_at | {node.length for node in handle.recent_snapshots}
            can_truncate = self._runtime.capabilities.can_truncate
            self.disk.mark_used({node.key: can_truncate or node.length in used for node in handle.pinned})
        handle.recent_snapshots = []
        while handle.pinned:
            node = handle.pinned.pop()
            node.users -= 1
            if node.users == 0:
                self._idle[node.key] = node

    def reserve(self, state: State, length: int) -> bool:
        """Reserves memory for a state to grow, and evicts as much as that takes."""
        while not self._runtime.reserve(state, length):
            if not self.evict():
                return False
        return True

    def evict(self) -> bool:
        """Drops the least recently used leaf, or else a snapshot. Returns False if there is neither."""
        if self._idle:
            self._remove(next(iter(self._idle.values())))
        elif self._snapshots:
            self._drop_snapshot(next(iter(self._snapshots.values())))
        else:
            return False
        return True

    def flush(self) -> None:
        """Drops every block. None may be pinned."""
        while self.evict():
            pass
        if self.disk:
            self.disk.clear()

    def export(self, handle: CacheHandle) -> KVBlocks:
        return KVBlocks({node.key: (self._resumable(node), self._export(node)) for node in handle.pinned})

    def forget(self, what: Forget) -> None:
        """Drops the blocks that extend past the first `keep` tokens, from the tip back to the first shared one.

        A partial block does not make its parent shared, and is dropped with it.
        """
        handle = CacheHandle(what.token_ids, what.cache_salt, what.media)
        erased = []
        for index in reversed(range(max(0, what.keep) // self._block, len(what.token_ids) // self._block)):
            key = self.key(handle, index)
            if node := self._nodes.get(key):
                if node.users or node.children:
                    break
                for leaf in (*node.partials, node):
                    self._remove(leaf)
            erased.append(key)
        if self.disk:
            self.disk.erase(erased)

    def dedup_blocks(self, handle: CacheHandle, state: State) -> None:
        """Points the pinned nodes at this state's blocks, which frees any copies that another sequence computed."""
        for node in handle.pinned:
            self._replace(node, self._runtime.share(state, node.length, snapshot=False))

    def _snapshot(self, handle: CacheHandle, node: _Node, state: State) -> None:
        if self._runtime.resumable_length(state, node.length) != node.length:
            return
        self._replace(node, self._runtime.share(state, node.length))
        self._snapshots[node.key] = node
        recent = handle.recent_snapshots
        spacing = _REPLY_SPACING_BLOCKS * self._block
        if recent and (recent[-1].length < handle.prompt_length or recent[-1].length % spacing):
            self._drop_unshared_snapshot(recent.pop())
        if node.length in handle.snapshot_at:
            self._offload(node)
        else:
            recent.append(node)
        if len(recent) > self._max_recent:
            self._drop_unshared_snapshot(recent.pop(0))
        self._limit_snapshots()

    def _limit_snapshots(self) -> None:
        if len(self._snapshots) > self._max_snapshots:
            self._drop_snapshot(next(iter(self._snapshots.values())))

    def _drop_unshared_snapshot(self, node: _Node) -> None:
        if node.users == 1:
            self._drop_snapshot(node)

    def _drop_snapshot(self, node: _Node) -> None:
        if self._is_partial(node):  # It has no children, so it is useless without its snapshot.
            self._remove(node)
        elif self._snapshots.pop(node.key, None):
            self._replace(node, self._runtime.share(node.state, node.length, snapshot=False))

    def _offload(self, node: _Node) -> None:
        if self.disk:
            self.disk.store(node.key, self._resumable(node), lambda: self._export(node))

    def _export(self, node: _Node) -> bytes:
        return self._runtime.export_state(node.state, node.length - self._block)

    def _is_partial(self, node: _Node) -> bool:
        return node.length % self._block != 0

    def _resumable(self, node: _Node) -> bool:
        return self._runtime.resumable_length(node.state, node.length) == node.length

    def _replace(self, node: _Node, state: State) -> None:
        self._runtime.free(node.state)
        node.state = state

    def _add(self, handle: CacheHandle, key: bytes, parent: _Node | None, length: int, state: State) -> _Node:
        node = self._nodes[key] = _Node(key, parent, length, state)
        if parent:
            if self._is_partial(node):
                parent.partials.add(node)
            else:
                parent.children += 1
            if handle.partial_end and not handle.media and self._runtime.capabilities.can_truncate:
                parent.newest_scored_child, node.tokens = key, handle.tokens[parent.length : length]
        return node

    def _remove(self, node: _Node) -> None:
        del self._nodes[node.key], self._idle[node.key]
        self._snapshots.pop(node.key, None)
        if node.parent and self._is_partial(node):
            node.parent.partials.remove(node)
        elif node.parent:
            node.parent.children -= 1
        self._runtime.free(node.state)

    def _pin(self, handle: CacheHandle, node: _Node) -> None:
        self._idle.pop(node.key, None)
        node.users += 1
        handle.pinned.append(node)
