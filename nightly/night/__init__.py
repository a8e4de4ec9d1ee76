"""A night: its stages in order, the scheduler, one job from start to end, and the journal."""
