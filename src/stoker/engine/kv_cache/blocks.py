"""A prefix's pages on their way from one engine to another."""

from dataclasses import dataclass, field


@dataclass
class KVBlocks:
    """It is read like the disk tier."""

    # By key, from the first block on: whether a sequence can go on from there, and the exported state.
    pages: dict[bytes, tuple[bool, bytes | memoryview]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(len(data) for _, data in self.pages.values())

    def has(self, key: bytes, resumable: bool) -> bool:
        return self.read(key, resumable) is not None

    def read(self, key: bytes, resumable: bool) -> bytes | memoryview | None:
        whole, data = self.pages.get(key, (False, None))
        return data if whole == resumable else None

    def discard(self, keys: list[bytes]) -> None:
        for key in keys:
            self.pages.pop(key, None)
