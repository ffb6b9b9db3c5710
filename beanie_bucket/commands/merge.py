"""Plans the conditional writes that merge new readings into a window's parts.

The steps run in order and stop at the first that loses a race. Any prefix of them leaves the window
sound, so that a crash or a new plan can follow it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import itemgetter

from beanie_bucket.batch import Batch
from beanie_bucket.commands import writes
from beanie_bucket.commands.writes import OPEN, PART_BYTES, SEALED, Group, Write
from beanie_bucket.duplicates import Addition, resolve
from beanie_bucket.spec import Policy, Spec
from beanie_bucket.values import Doc, stored_size


@dataclass(slots=True)
class Step:
    write: Write
    decides: dict[int, int] = field(default_factory=dict)
    """The outcomes that become true with this write."""
    finishes: list[int] = field(default_factory=list)
    """The readings that need nothing more after it."""


@dataclass(slots=True)
class Plan:
    outcomes: dict[int, int]
    """Of the readings that need no write."""
    steps: list[Step]
    complete: bool = True
    """If not, the window has to be read again after the steps."""


def may_hold(part: Doc, times: Sequence[datetime]) -> bool:
    """Whether a part's bounds include any of the sorted `times`."""
    own = part["_bucket"]
    if "first" not in own:
        return False
    place = bisect_left(times, own["first"])
    return place < len(times) and times[place] <= own["last"]


def plan_merge(spec: Spec, policy: Policy, batch: Batch, group: Group, parts: list[Doc]) -> Plan:
    """`parts` are the window's, in order. Sealed ones have `measurements` only if `may_hold`."""
    for part in parts:
        writes.check_own(spec, part)
    for part in parts[:-1]:
        if part["_bucket"]["state"] != SEALED:
            # A stale read, in which case this write fails; or a part 0 that was made again
            # after expiry or delete_all() had removed it from under the others.
            write, _ = writes.rewrite(spec, part, part["measurements"], seal=True)
            return Plan({}, [Step(write)], complete=False)
    stored = (measurement for part in parts for measurement in part.get("measurements", ()))
    resolution = resolve(spec, policy, group.key, batch, group.indexes, stored)
    planner = _Planner(spec, batch, group, parts)
    return Plan(resolution.outcomes, planner.steps(resolution.additions))


class _Planner:
    def __init__(self, spec: Spec, batch: Batch, group: Group, parts: list[Doc]) -> None:
        self._spec, self._batch, self._group, self._parts = spec, batch, group, list(parts)
        self._steps: list[Step] = []
        self._unfinished: list[Addition] = []

    def steps(self, additions: list[Addition]) -> list[Step]:
        spec, parts = self._spec, self._parts
        if additions and parts and parts[-1]["_bucket"]["state"] != SEALED:
            additions = self._fill_open_part(additions)
        number = parts[-1]["part"] + 1 if parts else 0
        high = parts[-1]["_bucket"]["high"] if parts else datetime.min
        while additions:
            count = self._room(additions, 0, 0)
            taken, additions = additions[:count], additions[count:]
            measurements = self._in_order([], taken)
            high = max(high, measurements[-1][spec.time])
            state = SEALED if additions else OPEN
            self._add(writes.insert(spec, self._group, number, measurements, state, high), taken)
            number += 1
        self._remove_replaced()
        return self._steps

    def _fill_open_part(self, additions: list[Addition]) -> list[Addition]:
        """Write what fits, seal the part if more is to come, and return the rest."""
        part = self._parts[-1]
        kept, size = part["measurements"], part["_bucket"]["bytes"]
        here = set(map(id, kept)) if any(addition.replaces for addition in additions) else set()
        swapped, others, gone = [], [], set()
        for addition in additions:
            old = [measurement for measurement in addition.replaces if id(measurement) in here]
            growth = self._size(addition) - sum(map(stored_size, old)) if old else 0
            if old and (size + growth <= PART_BYTES or len(old) == len(part["measurements"])):
                gone |= set(map(id, old))
                addition.replaces = [m for m in addition.replaces if id(m) not in here]
                swapped.append(addition)
                size += growth
            else:
                others.append(addition)
        if gone:
            kept = [measurement for measurement in kept if id(measurement) not in gone]
        count = self._room(others, len(kept) + len(swapped), size)
        taken, rest = swapped + others[:count], others[count:]
        measurements = self._in_order(kept, taken) if taken else kept
        write, self._parts[-1] = writes.rewrite(self._spec, part, measurements, seal=bool(rest))
        self._add(write, taken)
        return rest

    def _remove_replaced(self) -> None:
        """Only now that their corrections are stored, so that no crash loses both values."""
        gone = {id(old) for addition in self._unfinished for old in addition.replaces}
        if not gone:
            return
        for part in self._parts:
            kept = [m for m in part.get("measurements", ()) if id(m) not in gone]
            if len(kept) < len(part.get("measurements", ())):
                self._steps.append(Step(writes.rewrite(self._spec, part, kept)[0]))
        self._steps[-1].finishes += [i for each in self._unfinished for i in each.outcomes]

    def _add(self, write: Write, additions: list[Addition]) -> None:
        step = Step(write)
        for addition in additions:
            step.decides |= addition.outcomes
            if addition.replaces:
                self._unfinished.append(addition)
            else:
                step.finishes += addition.outcomes
        self._steps.append(step)

    def _room(self, additions: list[Addition], count: int, size: int) -> int:
        """How many of the first additions fit. An empty part takes one of any size."""
        for fitted, addition in enumerate(additions):
            size += self._size(addition)
            held = count + fitted
            if held and (held >= self._spec.max_readings or size > PART_BYTES):
                return fitted
        return len(additions)

    def _size(self, addition: Addition) -> int:
        if addition.measurement is self._batch.measurements[addition.index]:
            return self._batch.sizes[addition.index]
        return stored_size(addition.measurement)

    def _in_order(self, kept: list[Doc], additions: list[Addition]) -> list[Doc]:
        # The sort is stable, so ties stay in their order of arrival.
        added = [addition.measurement for addition in additions]
        return sorted(kept + added, key=itemgetter(self._spec.time))
