"""Names that all layers share. It imports nothing, so the command line starts at once."""

OUTCOMES = (
    "canonical",
    "flipped",
    "subspace",
    "saddle",
    "collapsed",
    "diverged",
    "singular",
    "unsettled",
)
# The runs that found the leading subspace, and those that came to rest anywhere.
OPTIMAL = OUTCOMES[:3]
SETTLED = OUTCOMES[:5]
METRICS = ("euclidean", "riemannian")
REGIONS = ("omega1", "anywhere")
