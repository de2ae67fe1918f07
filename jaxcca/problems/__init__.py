"""CCA problems, the moments of data, and the canonical basis."""
