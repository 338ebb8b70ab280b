"""A prefix's exported KV blocks, on their way from one engine to another."""

from dataclasses import dataclass, field


@dataclass
class KVBlocks:
    """The prefix cache reads these through the same methods as the disk cache."""

    # The keys are in the prefix's order. Each value says whether a sequence can resume there, and holds the data.
    blocks: dict[bytes, tuple[bool, bytes | memoryview]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(len(data) for _, data in self.blocks.values())

    def has(self, key: bytes, resumable: bool) -> bool:
        return self.read(key, resumable) is not None

    def read(self, key: bytes, resumable: bool) -> bytes | memoryview | None:
        is_resumable, data = self.blocks.get(key, (False, None))
        return data if is_resumable == resumable else None

    def discard(self, keys: list[bytes]) -> None:
        for key in keys:
            self.blocks.pop(key, None)
