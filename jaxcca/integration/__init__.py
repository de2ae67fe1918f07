"""Integration: one trajectory through `diffeqsolve`, and many through the ensemble kernel."""
