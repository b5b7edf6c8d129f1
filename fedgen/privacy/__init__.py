"""All that the guarantee rests on. docs/privacy.md gives the argument.

- `plan` fixes a job's sampling, noise and accounting from its settings, and `accounting/` finds its ε.
- `ledger` holds a site's charges on disk. `budget` lets one job spend each entry of its plan once.
- `records` and `sgd` are the two mechanisms, and the only ways to read private data. Both clip and add
  noise with `mechanism`, and draw from `randomness`. `clipping/` gives `sgd` its per-record gradients.
- `sharing` divides the noise on some sums among a roster's sites, `masking` hides each one's part, and
  `assumption` says what that asks of the others.
- `people`, `views` and `submodels` are their options. `training` and `checkpoint` run and resume DP-SGD.
- `audit/` tests the mechanisms with canaries, and `calculator` answers questions about DP-SGD.
"""
