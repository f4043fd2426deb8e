"""All that is known about the states and manifests of earlier versions, so that other modules know only today's.

- Version 2 of the state saves errors whole, the roles and norms of tensors, and the figures of complex values.
- Version 3 has bundles of mixed dtypes, for `verify` and `diff` too.
- Version 4 shows quantized weights as values by default, and tells more roles. It plans exports in another way,
  which `jobs/export/old_plans.py` knows. `diff --match` finds other pairs, and bundles have transposed pairs too.

`values` rewrites what a state holds when it is opened. `begun_work` and `trend_steps` finish what cannot be rewritten
without the checkpoints, and `refusals` knows the jobs that would end wrong.
"""

FIRST_VERSION_WITH_VALUES = 4
"""A job that began with an earlier version takes quantized weights as stored, unless it had `dequantize=True`."""
FIRST_VERSION_WITH_REORDERED_BUNDLES = 4
