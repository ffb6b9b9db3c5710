"""Plans the conditional writes that merge new readings into a window's parts.

The steps run in order and stop at the first that loses a race. Any prefix of them leaves the window
sound, so that a crash or a new plan can follow it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate
from operator import itemgetter

from beanie_bucket.batch import Batch
from beanie_bucket.commands import writes
from beanie_bucket.commands.writes import OPEN, PART_BYTES, SEALED, Appender, Group, Write
from beanie_bucket.duplicates import Resolution, resolve
from beanie_bucket.spec import Policy, Spec
from beanie_bucket.values import Doc, stored_size


@dataclass(slots=True)
class Step:
    write: Write
    finishes: dict[int, int] = field(default_factory=dict)
    """The outcomes of the readings that need nothing more after this write."""
    begins: dict[int, int] = field(default_factory=dict)
    """Those of corrections that it stores, and whose old value a later step removes."""
    tentative: bool = False
    """If the server refuses it, as it does a sum past 64 bits, a full rewrite may still work."""


@dataclass(slots=True)
class Plan:
    outcomes: dict[int, int]
    """Of the readings that need no write."""
    steps: list[Step]
    complete: bool = True
    """If not, the window has to be read again after the steps."""


def needed_readings(spec: Spec, earliest: datetime | None) -> Doc:
    """The expression for `measurements` in a merge's first read: null where it can do without.

    Given the `earliest` new reading, that includes the parts that only have to be topped up.
    """
    spared: list[Doc] = [{"$eq": ["$_bucket.state", SEALED]}]
    if earliest:
        own = {"$eq": ["$_bucket.fingerprint", spec.fingerprint]}
        spared.append({"$and": [own, {"$lt": ["$_bucket.high", earliest]}]})
    return {"$cond": [{"$or": spared}, None, "$measurements"]}


def may_hold(part: Doc, times: Sequence[datetime]) -> bool:
    """Whether a part's bounds include any of the sorted `times`."""
    own = part["_bucket"]
    if "first" not in own:
        return False
    place = bisect_left(times, own["first"])
    return place < len(times) and times[place] <= own["last"]


def plan_merge(spec: Spec, policy: Policy, batch: Batch, group: Group, parts: list[Doc]) -> Plan:
    """`parts` are the window's, in order, with the `needed_readings` and any that `may_hold`."""
    for part in parts:
        writes.check_own(spec, part)
    for part in parts[:-1]:
        if part["_bucket"]["state"] != SEALED:
            # A stale read, in which case this write fails; or a part 0 that was made again
            # after expiry or delete_all() had removed it from under the others.
            return Plan({}, [Step(writes.seal(spec, part))], complete=False)
    stored = [measurement for part in parts for measurement in part["measurements"] or ()]
    resolution = resolve(spec, policy, group.key, batch, group.indexes, stored)
    return Plan(resolution.settled, _Planner(spec, batch, group, parts, resolution).steps())


class _Planner:
    def __init__(
        self, spec: Spec, batch: Batch, group: Group, parts: list[Doc], resolution: Resolution
    ) -> None:
        self._spec, self._batch, self._group, self._parts = spec, batch, group, list(parts)
        self._resolution, self._replaces = resolution, resolution.replaces
        self._steps: list[Step] = []

    def steps(self) -> list[Step]:
        spec, parts, additions = self._spec, self._parts, self._resolution.additions
        if additions and parts and parts[-1]["_bucket"]["state"] != SEALED:
            unread = parts[-1]["measurements"] is None
            additions = self._top_up(additions) if unread else self._fill_open_part(additions)
        number = parts[-1]["part"] + 1 if parts else 0
        high = parts[-1]["_bucket"]["high"] if parts else datetime.min
        while additions:
            count = max(1, self._room(additions, 0, 0))  # an empty part takes one of any size
            taken, additions = additions[:count], additions[count:]
            measurements = self._in_order([], taken)
            high = max(high, measurements[-1][spec.time])
            state = SEALED if additions else OPEN
            self._add(writes.insert(spec, self._group, number, measurements, state, high), taken)
            number += 1
        self._remove_replaced()
        return self._steps

    def _top_up(self, additions: list[int]) -> list[int]:
        """Append what fits, seal the part if more is to come, and return the rest."""
        spec, part = self._spec, self._parts[-1]
        count = self._room(additions, part["transaction_count"], part["_bucket"]["bytes"])
        taken, rest = additions[:count], additions[count:]
        if taken:
            write = Appender(spec, self._batch).top_up(part, taken, seal=bool(rest))
            self._add(write, taken, tentative=True)
        else:
            self._steps.append(Step(writes.seal(spec, part)))
        return rest

    def _fill_open_part(self, additions: list[int]) -> list[int]:
        """The same by a rewrite, which can put readings among the stored ones or in their place."""
        part = self._parts[-1]
        kept, swapped, size = self._swap(part)
        others = [index for index in additions if index not in swapped]
        count = self._room(others, len(kept) + len(swapped), size)
        taken, rest = [*swapped, *others[:count]], others[count:]
        measurements = self._in_order(kept, taken) if taken else part["measurements"]
        write, self._parts[-1] = writes.rewrite(self._spec, part, measurements, seal=bool(rest))
        self._add(write, taken)
        return rest

    def _swap(self, part: Doc) -> tuple[list[Doc], set[int], int]:
        """The readings that stay, the corrections that take the others' place, and their size."""
        here = {id(measurement): measurement for measurement in part["measurements"]}
        swapped, size = set(), part["_bucket"]["bytes"]
        for index, replaced in self._replaces.items():
            old = [measurement for measurement in replaced if id(measurement) in here]
            growth = self._sizes([index])[0] - sum(map(stored_size, old))
            if old and size + growth <= PART_BYTES:
                self._replaces[index] = [m for m in replaced if not here.pop(id(m), None)]
                swapped.add(index)
                size += growth
        return list(here.values()), swapped, size

    def _remove_replaced(self) -> None:
        """Only now that their corrections are stored, so that no crash loses both values."""
        gone = {id(old) for replaced in self._replaces.values() for old in replaced}
        if not gone:
            return
        for part in self._parts:
            held = part["measurements"] or []
            kept = [measurement for measurement in held if id(measurement) not in gone]
            if len(kept) < len(held):
                self._steps.append(Step(writes.rewrite(self._spec, part, kept)[0]))
        unfinished = [index for index, replaced in self._replaces.items() if replaced]
        self._steps[-1].finishes |= self._resolution.outcomes(unfinished)

    def _add(self, write: Write, additions: list[int], *, tentative: bool = False) -> None:
        outcomes, replaces = self._resolution.outcomes, self._replaces
        finished = outcomes([index for index in additions if not replaces.get(index)])
        begun = outcomes(list(filter(replaces.get, additions)))
        self._steps.append(Step(write, finished, begun, tentative))

    def _room(self, additions: list[int], count: int, size: int) -> int:
        """How many of the first additions fit beside `count` readings of `size` bytes."""
        sizes = self._sizes(additions[: max(0, self._spec.max_readings - count)])
        return bisect_right(list(accumulate(sizes)), PART_BYTES - size)

    def _sizes(self, additions: list[int]) -> list[int]:
        sizes, corrections = self._batch.sizes, self._resolution.corrections
        return [stored_size(corrections[i]) if i in corrections else sizes[i] for i in additions]

    def _in_order(self, kept: list[Doc], additions: list[int]) -> list[Doc]:
        # The sort is stable, so ties stay in their order of arrival.
        added = self._resolution.measurements(self._batch, additions)
        return sorted(kept + added, key=itemgetter(self._spec.time))
