"""Rules, the named catalogue, and what is measured at a state."""
