import numpy as np

D = np.diag([1.0, 2.0])
