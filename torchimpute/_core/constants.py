"""Numbers that mean the same wherever they appear."""

TINY = 1e-100  # keeps a divisor or a logarithm's argument from 0, and changes nothing else
ROUNDING = 1e-20  # a sum of squares in z below this is what rounding left of 0
LEAST_VARIANCE = 1e-9  # in z; keeps exact copies of a column invertible
NINETY = 1.645  # deviations on each side of a 90% interval

SURPRISE = 16.0  # minus the log of the chance under which a pattern is taken for a rule
TYPOS = 0.02  # of the rows that bear on a rule: so many may break it
FEWEST_CELLS = 10  # to judge anything by
PRIOR_CELLS = 30  # the weight of all the columns' experience beside one column's own
WIDEST_COVARIANCE = 256  # features; a wider table never forms a features × features matrix
MOST_LEARNT = 2**18  # rows of a longer table that the default method learns from
SEARCHED_ROWS = 2**13  # that `fit` searches for codes
BLOCK_CELLS = 2**20  # numbers that `fit` holds in one temporary tensor
CACHED_CELLS = 2**17  # and in one that should stay in a CPU's cache
