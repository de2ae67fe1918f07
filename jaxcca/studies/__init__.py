"""Studies and sweeps: from a config file to a result folder."""
