"""scikit-learn estimators: linear, kernel and streaming CCA."""
