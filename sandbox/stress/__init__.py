"""Many nights with random faults and overlaps, and the audits of what they leave."""
