"""Ensembles with labelled outcomes, equilibria, stability and basins."""
