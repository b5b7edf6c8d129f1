from fedgen.strategies.feddiff.from_prior import FromPrior


class FromPriorAndRetrieval(FromPrior):
    pass
