"""A place that events are sent to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from jobyard.model.event import Event, EventKind


class DeliveryError(Exception):
    """Why a channel did not take its events, in words that hold no secret."""


class Channel(ABC):
    name: str  # stored in the outbox and shown to the user: stable, and free of secrets
    kinds: frozenset[EventKind]
    interval: float  # the least seconds between two sends

    def wants(self, event: Event) -> bool:
        return event.kind in self.kinds

    @abstractmethod
    def send(self, events: Sequence[Event]) -> None:
        """Deliver the events, and return once all are safely there. Never runs twice at once."""
