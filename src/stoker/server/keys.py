"""An API key, and what it allows."""

import hmac
from dataclasses import dataclass, field

from stoker.errors import RequestError
from stoker.generation.request.types import SchedulingOptions, resolve_priority
from stoker.protocol.request import PRIORITIES, Priority


@dataclass(frozen=True)
class Key:
    name: str  # It owns what the key stores. It is empty for `--api-key`, and on a server without keys.
    secret: str = field(repr=False)
    admin: bool = False
    max_priority: Priority = PRIORITIES[0]
    max_running: int | None = None
    tokens_per_minute: int | None = None
    share_cache: bool = False

    def require_admin(self, action: str) -> None:
        if not self.admin:
            raise RequestError(f"{action} needs an admin key, and the key {self.name} is not one", code="forbidden")

    def restrict(self, scheduling: SchedulingOptions) -> SchedulingOptions:
        """Lowers the priority to this key's ceiling, and makes the cache salt its own."""
        priority, salt = scheduling.priority, scheduling.cache_salt
        if PRIORITIES.index(resolve_priority(priority, infill=True)) < PRIORITIES.index(self.max_priority):
            priority = self.max_priority
        if not self.share_cache:  # Without the secret, no other client can send a salt that equals the result.
            salt = hmac.new(self.secret.encode(), salt.encode(), "sha256").hexdigest()
        return scheduling._replace(priority=priority, cache_salt=salt)


NO_KEY = Key("", "", admin=True, share_cache=True)
