"""Every tuned constant of strategy `auto`. None can change the output. docs/architecture.md has the outline."""

# Making trees

MIN_TREE_SIZE = 8  # a tree is built with this many nodes, or with twice as many as the last pass verified
BASE_HEAD_PATHS = 5  # a head gives this many paths, and one more for every two nodes of the tree
ACCEPTANCE_BY_RANK = (0.65, 0.13, 0.055, 0.03)  # typical of a position's best candidates; no path takes a later one
MIN_LOG_PROBABILITY = -8.0  # given to a token that is not among a head's candidates
NOISE_WEIGHT = 0.8  # of the target's Gumbel noise in a head's scores; below 1, since those are not the target's
DEPTH_PER_MATCHED_TOKEN = 4  # lookup drafts at most this many tokens for each token of its match
REJECTED_SLOTS = 1 << 13  # in a request's table of what the target predicted in rejected rows
MERGE_RATE = 0.25  # how far the shared acceptance model moves towards the copy that a finished request has trained
CHAIN_RATE_DECAY = 0.97  # with each pass, of the counts behind the acceptance rate of a top path on a GPU

# Choosing rows

MAX_ROWS = 256  # of a pass that the cost table tells apart. No draft tokens are added beyond them
MIN_NODE_PROBABILITY = 0.04  # a draft token that is less likely to be accepted does not repay even its bookkeeping
PROBE_COST = 0.02  # the share of a pass that is charged for trying another width, even if the cost table finds it free

# A batch is compute-bound when a draft token pays for its row only at a high probability of acceptance. Between
# these two bounds a batch stays as it is, because the drafter is worse for a while after it has missed hidden states.
COMPUTE_BOUND_ABOVE = 0.6
MEMORY_BOUND_BELOW = 0.3
SHORT_PREFILL = 512  # tokens; a request with no more left to prefill counts as part of the batch

# Batches. A request that runs ahead of the others leaves a smaller and less efficient batch behind, so part of its
# gain is lost again.
BATCH_MARGIN = 0.2  # the share of a plain pass by which the drafter must beat it in a large batch; half in a pair
MIN_BATCH = 4  # requests; a smaller batch is never compute-bound, shares no account, and knows neither rule below
MIN_LOOKUP_SPEEDUP = 1.15  # a batch that runs no drafter verifies lookup's drafts only for this gain
REST_PASSES = 7  # after a pass without drafts, so many follow in which none is looked for

# The cost table. Its errors are in log seconds, so 0.1 is about 10%.

FREE_ROWS_ON_CPU = 7  # until passes are timed, so many rows are taken as nearly free, and more cost in proportion
FREE_ROWS_ON_GPU = 64
TIMING_VARIANCE = 0.1**2  # of the difference between two timings
STEP_VARIANCE = 0.04  # of the prior's step from 1 row to 2. The step from n rows to n + 1 has 1 / n of it
OUTLIER_DEVIATIONS = 2.0  # an error is clipped to so many standard deviations
ERROR_TO_VARIANCE = 0.01  # the share of a squared error that joins the variance, so that a lasting error is corrected
LEVEL_RATE = 0.1  # how far one timing moves the level of the whole table
MAX_LEVEL_ERROR = 0.5  # a timing's error is clipped to this first

# Choosing sources: when to run the drafter, lookup or a probe, each of which has a `TimeAccount`

LONG_MATCH = 5  # tokens; a request whose lookup match is this long is taken to be copying earlier text
RETRY_SHARE = 0.003  # of decoding time, for trying again one kind of work that has not been paying
OUTCOME_WEIGHT = 0.5  # one run's outcome is noisy, so it counts for less than the expectation
INITIAL_BALANCE = 3  # of an account, in multiples of the work's cost
MAX_BALANCE = 16  # likewise. With a cap, work that stops paying is dropped within a few runs
TRUST_RATE = 0.01  # of the moving average of whether the drafter ran, which scales a new request's initial balance
CREDIBLE_SHORTFALL = 2  # a drafter is doubted once its first token is accepted this many times less often than expected
CREDIBILITY_DECAY = 0.95  # of both those counts, with each run
RECENT_TIMINGS = 8  # the usual time of a piece of work is the mean of so many
LONGEST_USUAL = 2  # times the least of them. A longer timing counts as this
