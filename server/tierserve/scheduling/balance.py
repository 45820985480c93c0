"""Finds the tiers at which a set of budgets hold together, and the budgets that cannot."""

from collections.abc import Callable

import numpy as np

from tierserve.scheduling.latency import Vector
from tierserve.scheduling.outlook import Indices, Outlook, Times

WORTH_MOVING = 1.05  # nobody moves down to speed a strained job up by less
LOST_STRAIN = 1.1  # past this, even at its floor, a budget is given up
PATIENT_STRAIN = 0.9


class Balance:
    def __init__(self, outlook: Outlook, stretch: Callable[[int], float]) -> None:
        """`stretch(tier)` is how much longer work takes while new requests keep coming and get that tier."""
        self.outlook, self._stretch = outlook, stretch
        self.everyone: Indices = np.arange(len(outlook.tiers))

    def holds(self, limit: float) -> bool:
        return bool(self._times(self.everyone, self.outlook.tiers).strain.max() <= limit)

    def settle(self, chosen: Indices, limit: float) -> list[int]:
        """Puts one ceiling over the pressed jobs, as high as holds: a step with few tiers reads few readouts."""
        tiers = self.outlook.tiers.copy()
        if len(chosen) and len(pressed := self._pressed(chosen, tiers[chosen], limit)):
            floors, current = self.outlook.floors[pressed], tiers[pressed]
            allowed = np.maximum(self._times(pressed, floors).strain * WORTH_MOVING, limit)
            for ceiling in range(int(current.max()), -1, -1):
                tiers[pressed] = trial = np.maximum(np.minimum(current, ceiling), floors)
                if (self._times(pressed, trial).strain <= allowed).all():
                    break
        return [int(tier) for tier in tiers]

    def least_strain(self, chosen: Indices) -> Vector:
        """What each job comes to if all move to their floors, the patient sit out, and nothing more arrives."""
        strain, floors = np.zeros(len(self.everyone)), self.outlook.floors
        if len(pressed := self._pressed(chosen, floors[chosen], PATIENT_STRAIN)):
            strain[pressed] = self.outlook.times(pressed, floors[pressed]).strain
        return strain[chosen]

    def keepable(self) -> Indices:
        """Gives up the worse half of the hopeless at a time, since without them the rest may hold."""
        kept = self.everyone
        while len(kept) and (strain := self.least_strain(kept)).max() > LOST_STRAIN:
            kept = kept[strain < np.median(strain[strain > LOST_STRAIN])]
        return kept

    def _pressed(self, chosen: Indices, tiers: Indices, limit: float) -> Indices:
        """The strained jobs, and those that cannot afford to sit out until these are done."""
        times = self._times(chosen, tiers)
        wait = times.allowed[times.strain > limit].max(initial=0)
        return np.compress(times.allowed * (limit - times.strain) < wait, chosen)

    def _times(self, chosen: Indices, tiers: Indices) -> Times:
        return self.outlook.times(chosen, tiers, self._stretch(int(tiers.max())))
