"""The rule that says which old versions housekeeping deletes."""

import collections
import time
from dataclasses import dataclass

from infra import tracking
from infra.errors import UserError
from infra.tracking import registry, standings
from tasks.artifacts.kinds import root_of
from tasks.artifacts.lineage import follow_storage
from tasks.maintenance.deletion import Registered, registered_versions, vae_key


@dataclass(frozen=True)
class Retention:
    keep_versions: int
    """How many of each model's newest versions stay."""
    model: str = ""
    """The one model to which this applies, with its VAEs. By default, all in the storage root."""

    def __post_init__(self) -> None:
        if self.keep_versions < 1:
            raise UserError(f"The versions to keep are 1 or more, not {self.keep_versions}.")

    def expired(self, root: str, keep_days: float) -> list[Registered]:
        """List the versions of a storage root that nothing speaks for."""
        names = list(registry.aliases()) if tracking.exists() else []
        if self.model and self.model not in names:
            listed = ", ".join(names) or "none yet"
            raise UserError(f"The registry has no model {self.model}. Its models are: {listed}.")
        if not names:
            return []
        follow_storage(root)
        for name in [self.model] if self.model else names:
            standings.follow_alias(name)  # This tells where a rollback would go.
        versions = registered_versions()
        cutoff = time.time() - 86400 * keep_days
        num_newer: collections.Counter[str] = collections.Counter()
        expired = []
        for each in versions:
            name = each.version.name
            is_chosen = not self.model or name in (self.model, f"{self.model}-vae")
            is_old = num_newer[name] >= self.keep_versions and each.created < cutoff
            if is_chosen and is_old and root_of(each.bundle) == root and not each.is_protected:
                expired.append(each)
            num_newer[name] += 1
        if not any(each.is_vae for each in expired):
            return expired
        staying = (each for each in versions if not each.is_vae and each not in expired)
        in_use = {vae_key(each.bundle) for each in staying if root_of(each.bundle) == root}
        return [each for each in expired if not (each.is_vae and each.key in in_use)]


def retention_for(keep_versions: int | None, model: str) -> Retention | None:
    """Return the rule that a command or a form asks for, if it asks for one."""
    if model and not keep_versions:
        raise UserError(f"Say how many versions of {model} to keep, with --keep-versions.")
    return Retention(keep_versions, model) if keep_versions else None
