"""Many nights of overlapping runs and faults, on the real night and prune but an engine and registry in memory."""
