"""The indices (slots) of the counts and sums in a summary, and the bin codes of a series.

A summary is one vector of integers, with these sections in order:

1. a header of ``HEADER_SIZE`` record counts;
2. ``SERIES_STRIDE`` slots for each binned series;
3. for each monitored pair of series, the sum of the products of their scores;
4. for each segment, its event count, one score sum per series, and one count per series of faulty values
   (missing, invalid, outlier or unseen category).
"""

# The header.
EVENT_COUNT_SLOT = 0
REJECTED_COUNT_SLOT = 1
LATE_COUNT_SLOT = 2
ID_COUNT_SLOT = 3
DUPLICATE_COUNT_SLOT = 4
ADDED_FIELD_COUNT_SLOT = 5
HEADER_SIZE = 6

# The slots of a series, relative to its offset. A value's code is the slot that counts it, and the first
# BIN_COUNT codes are the histogram's bins.
BIN_COUNT = 32
NULL_CODE = 32
ABSENT_CODE = 33
INVALID_CODE = 34
CODE_COUNT = 35
SCORE_SQUARE_SUM_SLOT = 35
# The moments of log2 |x| over the nonzero values. A change of unit shifts their mean.
LOG_COUNT_SLOT = 36
LOG_SUM_SLOT = 37
LOG_SQUARE_SUM_SLOT = 38
# The events in steps that hold a single value. It is 0 until ``steps.fill_stuck_counts`` sets it.
STUCK_COUNT_SLOT = 39
SERIES_STRIDE = 40

# A feature with this fraction of stuck events in the reference is piecewise constant, like the hour of day.
MIN_PIECEWISE_CONSTANT_FRACTION = 0.2

# The bins of a numeric series that lie outside the reference's range. Those between them lie inside it.
LOW_OUTLIER_BIN = 0
BELOW_RANGE_BIN = 1
ABOVE_RANGE_BIN = 30
HIGH_OUTLIER_BIN = 31

# Numbers of larger magnitude are excluded from every range, so that sums of the others cannot overflow.
MAX_MAGNITUDE = 1e290

# The bins of a categorical series: one per frequent category, then hash buckets for the rarer ones.
MAX_FREQUENT_CATEGORIES = 23
HASH_BUCKET_COUNT = 8
UNSEEN_CATEGORY_BIN = 31

# The integer that represents 1.0. Scores and logarithms are fixed-point, so sums are exact in any order.
FIXED_POINT_SCALE = 256
