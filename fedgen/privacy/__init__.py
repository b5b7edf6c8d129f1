"""All that the guarantee rests on: the plan, its accounting, the ledger and the mechanisms.

Code elsewhere reads private data only through `statistics.Records` and `training.train`, which a
`ledger.Ledger` pays for. docs/privacy.md gives the argument.
"""
