"""What the parts of the scheduler share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tierserve.model.lineup import Lineup, Relation
from tierserve.scheduling.costs import StepCosts
from tierserve.scheduling.kv_cache import KVCache
from tierserve.scheduling.policy import Policy
from tierserve.scheduling.table import Flags, Ints, RequestTable
from tierserve.scheduling.traffic import Traffic


@dataclass(frozen=True)
class State:
    policy: Policy
    lineup: Lineup
    table: RequestTable
    costs: StepCosts
    traffic: Traffic
    cache: KVCache
    max_running: int

    @cached_property
    def keeps_kv(self) -> Flags:
        """Whether a request keeps its KV when it moves, as [from tier, to tier]."""
        return np.not_equal(self.lineup.relations, Relation.APART)

    @cached_property
    def rungs(self) -> Ints:
        """Each tier's rung."""
        return np.array([tier.rung for tier in self.lineup.tiers])

    @property
    def margin(self) -> float:
        """The factor on a forecast that allows for the machine's swings in speed."""
        return 1 + self.policy.safety * self.costs.swing
