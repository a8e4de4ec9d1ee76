"""Stand-ins for what cannot be had here, or would be too slow: faults, hosted services and upstreams."""
