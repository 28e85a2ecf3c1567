"""Debounces per-frame conditions into alerts."""

from typing import Literal

AlertKind = Literal["near_iris", "eye_left_view"]
ACTIVATION_DELAY_S: dict[AlertKind, float] = {"near_iris": 0.3, "eye_left_view": 1.0}
CLEAR_DELAY_S = 2.0


class AlertDebouncer:
    def __init__(self) -> None:
        self.active: set[AlertKind] = set()
        self._since_s: dict[AlertKind, float] = {}
        self._last_true_s: dict[AlertKind, float] = {}

    def update(self, kind: AlertKind, condition: bool, time_s: float) -> float | None:
        """Return when `condition` became true if this call activates the alert, and else None."""
        if not condition:
            self._since_s.pop(kind, None)
            if time_s - self._last_true_s.get(kind, time_s) >= CLEAR_DELAY_S:
                self.active.discard(kind)
            return None
        since_s = self._since_s.setdefault(kind, time_s)
        self._last_true_s[kind] = time_s
        if kind in self.active or time_s - since_s < ACTIVATION_DELAY_S[kind]:
            return None
        self.active.add(kind)
        return since_s
