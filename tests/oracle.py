"""The answers, worked out the slow and obvious way. It shares no code with the library."""

import statistics
from datetime import timedelta, timezone
from functools import cache
from zoneinfo import ZoneInfo

STEP = timedelta(minutes=15)
"""Every clock change and window in the tests falls on a quarter of an hour."""
MINUTES = {"15m": 15, "30m": 30, "1h": 60, "2h": 120, "3h": 180, "8h": 480}
CALENDAR = {
    "1d": lambda day: day,
    "1w": lambda day: day - timedelta(days=day.weekday()),
    "1mo": lambda day: (day.year, day.month),
    "3mo": lambda day: (day.year, (day.month - 1) // 3),
    "1y": lambda day: day.year,
}


def _clock(instant, zone):
    return instant.astimezone(ZoneInfo(zone)).replace(tzinfo=None)


@cache
def _is_edge(instant, every, zone):
    now = _clock(instant, zone)
    if every in CALENDAR:
        name = CALENDAR[every]
        before = (_clock(instant - STEP * steps, zone) for steps in range(1, 9))
        return all(name(clock.date()) < name(now.date()) for clock in before)
    shown, skipped = [now], _clock(instant - STEP, zone) + STEP
    while skipped < now:
        shown.append(skipped)
        skipped += STEP
    return any((clock.hour * 60 + clock.minute) % MINUTES[every] == 0 for clock in shown)


@cache
def _window(start, every, zone):
    end = start + STEP
    while not _is_edge(start, every, zone):
        start -= STEP
    while not _is_edge(end, every, zone):
        end += STEP
    return start, end


def window(instant, every, zone):
    instant = instant.astimezone(timezone.utc)
    quarter = instant.replace(minute=instant.minute // 15 * 15, second=0, microsecond=0)
    return _window(quarter, every, zone)


def record(stored, reading, policy):
    """Add to a list in order of arrival, and say what happened: (outcome, conflict)."""
    place = (reading.sensor_id, reading.timestamp)
    ties = [other for other in stored if (other.sensor_id, other.timestamp) == place]
    conflict = bool(ties) and reading not in ties
    if not ties or policy == "keep_all" or (policy == "keep_distinct" and conflict):
        stored.append(reading)
        return "inserted", conflict
    if policy == "keep_last" and ties != [reading]:
        stored[:] = [other for other in stored if other not in ties] + [reading]
        return "replaced", True
    return "duplicates", conflict


def in_order(stored):
    return sorted(stored, key=lambda reading: (reading.timestamp, reading.sensor_id))


def summarize(stored, every=None, zone="UTC", by=("sensor_id",)):
    """Rows for the model of `support.declare`."""
    groups = {}
    for reading in in_order(stored):
        dates = window(reading.timestamp, every, zone) if every else ()
        key = tuple(getattr(reading, name) for name in by)
        groups.setdefault((tuple((v is not None, v) for v in key), dates), []).append(reading)
    rows = []
    for (key, dates), readings in sorted(groups.items()):
        values = [reading.temperature for reading in readings]
        humidities = [reading.humidity for reading in readings if reading.humidity is not None]
        rows.append(
            dict(zip(by, (value for _, value in key)))
            | dict(zip(("start_date", "end_date"), dates))
            | {
                "transaction_count": len(values),
                "total": sum(values),
                "mean": statistics.fmean(values),
                "low": min(values),
                "high": max(values),
                "opening": values[0],
                "closing": values[-1],
                "humid": len(humidities),
                "driest": min(humidities, default=None),
                "mean_humidity": statistics.fmean(humidities) if humidities else None,
            }
        )
    return rows


def dumped(rows, *, dates=True):
    return [row.model_dump(exclude=() if dates else {"start_date", "end_date"}) for row in rows]
