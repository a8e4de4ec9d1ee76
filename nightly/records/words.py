"""The phrases that the views and the webhooks have in common."""

from nightly.config.lock import Hold
from nightly.records.record import CheckResult

_NAMED_CELLS = 6


def cell_list(cells: list[str]) -> str:
    """Names the cells, or of many the first few."""
    if len(cells) <= _NAMED_CELLS:
        return ", ".join(cells)
    return f"{', '.join(cells[: _NAMED_CELLS - 1])} and {len(cells) - _NAMED_CELLS + 1} more cells"


def check_name(check: CheckResult) -> str:
    """A check's name, with the platform if the image has several."""
    return f"{check.name} on {check.platform}" if check.platform else check.name


def hold_event(hold: Hold) -> str:
    """Says where a source or base is held and since when, as in `is held at 1a2b3c4 since night 26122505`."""
    return f"is held at {hold.label(hold.commit)} since night {hold.since} (the head is {hold.label(hold.head)})"
