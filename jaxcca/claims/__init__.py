"""Claims about flows, tested by experiment: the paper's, and those of users' own rules."""
