"""The prefix cache: a radix tree whose digits are blocks of tokens, over a disk tier.

A node's key is a hash chained from its parent's, so the tree needs no child pointers, holds no token ids, and finds a
child with one dictionary look-up however large it grows.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from stoker.block_files import MediaRun, extend_keys
from stoker.engine.kv_cache.blocks import KVBlocks
from stoker.engine.kv_cache.disk import DiskCache
from stoker.runtimes.base import Runtime, State

_SPACING = 256
_TAIL = 128  # templates rewrite the end of a prompt in the next turn, and users edit it


def find_landmarks(prompt: list[int], end_tokens: frozenset[int], block: int) -> set[int]:
    """Lengths in whole blocks: at the ends of messages, thinned out apart from the first and last, and near the end."""
    ends = [position + 1 for position, token in enumerate(prompt) if token in end_tokens]
    spaced = ends[:1]
    for end in ends:
        if end - spaced[-1] >= _SPACING:
            spaced.append(end)
    lengths = [*spaced, *ends[-1:], len(prompt) - _TAIL, len(prompt) - 1]
    return {length // block * block for length in lengths if length >= block}


_SNAPSHOT_SHARE = 3  # snapshots get a third of the memory at most
_FEWEST_SNAPSHOTS = 4  # two near a prompt's end, and two while the newest block's replaces the one before
_RESTORE_BYTES = 128 << 20  # per call, so that a long prefix never keeps the engine from its input
_SHARED_RESTORE = 32  # beside a stream, a call takes so many times less


@dataclass(slots=True, eq=False)
class _Node:
    key: bytes
    parent: "_Node | None"
    length: int
    state: State  # for the whole prefix
    children: int = 0
    users: int = 0


@dataclass(slots=True)
class CacheHandle:
    """One sequence's way down the tree.

    If the runtime cannot rewind, snapshots are kept at the `landmarks`, which are lengths, and at the newest block.
    """

    salt: str = ""
    media: Sequence[MediaRun] = ()
    received: KVBlocks | None = None  # pages from another engine, which are read in place of the disk
    landmarks: set[int] = field(default_factory=set)
    keys: list[bytes] = field(default_factory=list)
    pinned: list[_Node] = field(default_factory=list)
    newest_snapshot: _Node | None = None


class PrefixCache:
    def __init__(self, runtime: Runtime, disk: DiskCache | None = None) -> None:
        self._runtime = runtime
        self.disk = disk
        self._block = runtime.capabilities.block_tokens
        self._nodes: dict[bytes, _Node] = {}
        # Unpinned nodes, least recently used first. Branches are released from the tip, so the first is a leaf.
        self._idle: OrderedDict[bytes, _Node] = OrderedDict()
        self._snapshots: OrderedDict[bytes, _Node] = OrderedDict()
        self._most_snapshots = max(
            _FEWEST_SNAPSHOTS, runtime.capabilities.memory // _SNAPSHOT_SHARE // max(1, runtime.cost(0))
        )

    @property
    def blocks(self) -> int:
        return len(self._nodes)

    @property
    def pinned_blocks(self) -> int:
        return len(self._nodes) - len(self._idle)

    def key(self, branch: CacheHandle, tokens: list[int], index: int) -> bytes:
        if index >= len(branch.keys):
            extend_keys(branch.keys, index + 1, tokens, branch.salt, branch.media, self._block)
        return branch.keys[index]

    def reach(self, branch: CacheHandle, tokens: list[int], limit: int) -> int:
        """The longest prefix in memory, of at most `limit` tokens, that goes beyond the pinned one. Else 0."""
        longest = matched = 0
        for index in range(len(branch.pinned), limit // self._block):
            if (node := self._nodes.get(self.key(branch, tokens, index))) is None:
                break
            matched = node.length
            longest = matched if self._resumable(node) else longest
        if matched > longest:
            branch.landmarks.add(matched)  # texts part here, so more will
        return longest

    def resume(self, branch: CacheHandle, tokens: list[int], limit: int) -> tuple[State, int]:
        """A new state for the longest prefix in memory of at most `limit` tokens, and its length. Pins that prefix."""
        length = self.reach(branch, tokens, limit)
        for key in branch.keys[: length // self._block]:
            self._pin(branch, self._nodes[key])
        if not length:
            return self._runtime.new_state(), 0
        if (tip := branch.pinned[-1]).key in self._snapshots:
            self._snapshots.move_to_end(tip.key)
        return self._runtime.share(tip.state, length), length

    def reach_stored(self, branch: CacheHandle, tokens: list[int], limit: int) -> int:
        """Like `reach`, outside memory. It also writes whatever the disk has lost of the pinned prefix."""
        longest = 0
        for node in branch.pinned:
            self._spill(node)
        if store := branch.received or self.disk:
            for index in range(len(branch.pinned), limit // self._block):
                if store.has(key := self.key(branch, tokens, index), resumable=True):
                    longest = (index + 1) * self._block
                elif not store.has(key, resumable=False):
                    break
        return longest

    def restore(
        self, branch: CacheHandle, tokens: list[int], state: State, target: int, alone: bool
    ) -> tuple[int, bool]:
        """Grow a state of the pinned prefix towards a stored `target`. Gives its length, and False on a fault."""
        store = branch.received or self.disk
        assert store
        length, unread = len(branch.pinned) * self._block, _RESTORE_BYTES / (1 if alone else _SHARED_RESTORE)
        while length < target and unread > 0:
            key, last = branch.keys[length // self._block], length + self._block == target
            data = None if last else store.read(key, resumable=False)
            if (data := data or store.read(key, resumable=True)) is None:
                # Damage seldom comes alone, and a file that exists is not written again.
                store.discard(branch.keys[length // self._block : target // self._block])
                break
            length, unread = length + self._block, unread - len(data)
            self._runtime.import_state(state, length, data)
        branch.landmarks.add(target)
        self.publish(branch, tokens, state, length)
        return length, length == target or unread <= 0

    def publish(self, branch: CacheHandle, tokens: list[int], state: State, length: int) -> None:
        """Offer the blocks that a state of `length` tokens has completed since the last call."""
        blocks = range(len(branch.pinned), length // self._block)
        for index in blocks:
            key, end = self.key(branch, tokens, index), (index + 1) * self._block
            if (node := self._nodes.get(key)) is None:
                parent = branch.pinned[-1] if index else None
                node = self._nodes[key] = _Node(key, parent, end, self._runtime.share(state, end, snapshot=False))
                if parent:
                    parent.children += 1
                self._spill(node)
            self._pin(branch, node)
        # An accepted draft may have run past the block's end, but the state can still go back there.
        if blocks and not self._resumable(tip := branch.pinned[-1]):
            self._snapshot(branch, tip, state)

    def release(self, branch: CacheHandle) -> None:
        if branch.newest_snapshot:
            self._spill(branch.newest_snapshot)
            branch.newest_snapshot = None
        if self.disk and branch.pinned:
            self.disk.mark_used(branch.keys[: len(branch.pinned)])
        while branch.pinned:
            node = branch.pinned.pop()
            node.users -= 1
            if node.users == 0:
                self._idle[node.key] = node

    def reserve(self, state: State, length: int) -> bool:
        """Make room for a state to grow, evicting as much as that takes."""
        while not self._runtime.reserve(state, length):
            if not self.evict():
                return False
        return True

    def evict(self) -> bool:
        """Drop the least recently used leaf, or else a snapshot. False if there is neither."""
        if self._idle:
            self._remove(next(iter(self._idle.values())))
        elif self._snapshots:
            self._drop_snapshot(next(iter(self._snapshots.values())))
        else:
            return False
        return True

    def flush(self) -> None:
        """Drop every block. None may be pinned."""
        while self.evict():
            pass
        if self.disk:
            self.disk.clear()

    def export(self, branch: CacheHandle) -> KVBlocks:
        """The pinned prefix."""
        return KVBlocks({node.key: (self._resumable(node), self._export(node)) for node in branch.pinned})

    def forget(self, tokens: list[int], keep: int, salt: str = "", media: Sequence[MediaRun] = ()) -> None:
        """Drop the blocks that reach beyond the first `keep` tokens, from the tip up to the first that is shared."""
        branch, erased = CacheHandle(salt, media), []
        for index in reversed(range(max(0, keep) // self._block, len(tokens) // self._block)):
            if node := self._nodes.get(key := self.key(branch, tokens, index)):
                if node.users or node.children:
                    break
                self._remove(node)
            erased.append(key)
        if self.disk:
            self.disk.erase(erased)

    def shed(self, branch: CacheHandle, state: State) -> None:
        """A last resort: pinned nodes may hold another sequence's copy of the state's tokens."""
        for node in branch.pinned:
            self._replace(node, self._runtime.share(state, node.length, snapshot=False))

    def _snapshot(self, branch: CacheHandle, node: _Node, state: State) -> None:
        if self._runtime.resumable(state, node.length) != node.length:
            return
        self._replace(node, self._runtime.share(state, node.length))
        self._snapshots[node.key] = node
        if (older := branch.newest_snapshot) and older.users == 1:
            self._drop_snapshot(older)
        branch.newest_snapshot = None if node.length in branch.landmarks else node
        if not branch.newest_snapshot:
            self._spill(node)
        if len(self._snapshots) > self._most_snapshots:
            self._drop_snapshot(next(iter(self._snapshots.values())))

    def _drop_snapshot(self, node: _Node) -> None:
        if self._snapshots.pop(node.key, None):
            self._replace(node, self._runtime.share(node.state, node.length, snapshot=False))

    def _spill(self, node: _Node) -> None:
        if self.disk:
            self.disk.offer(node.key, self._resumable(node), lambda: self._export(node))

    def _export(self, node: _Node) -> bytes:
        return self._runtime.export_state(node.state, node.length - self._block)

    def _resumable(self, node: _Node) -> bool:
        return self._runtime.resumable(node.state, node.length) == node.length

    def _replace(self, node: _Node, state: State) -> None:
        self._runtime.free(node.state)
        node.state = state

    def _remove(self, node: _Node) -> None:
        del self._nodes[node.key], self._idle[node.key]
        self._snapshots.pop(node.key, None)
        if node.parent:
            node.parent.children -= 1
        self._runtime.free(node.state)

    def _pin(self, branch: CacheHandle, node: _Node) -> None:
        self._idle.pop(node.key, None)
        node.users += 1
        branch.pinned.append(node)
