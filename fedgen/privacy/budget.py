"""One round of a job's budget at one site. Each entry of the plan can be spent once, and nothing else."""

from torch import Tensor

from fedgen.errors import PrivacyError
from fedgen.privacy.people import People
from fedgen.privacy.plan import Plan, Training
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.records import Allowance, Members, Records
from fedgen.privacy.sharing import Contribution


class Budget:
    def __init__(
        self,
        plan: Plan,
        stream: SecretStream,
        round: int = 1,
        people: Tensor | None = None,
        contribution: Contribution | None = None,
    ) -> None:
        """The statistics belong to the first round. `people` (N), if they are the unit, own the records.

        With shared noise, the site has a `contribution` to its roster's sums.
        """
        self.contribution = contribution
        self.plan = plan
        self.stream = stream
        self.people = people
        self._statistics = dict(plan.statistics) if round == 1 else {}
        self._trainings = plan.trainings
        self.charged: set[str] = set()

    def records(self, name: str, rows: Tensor, *further: str) -> Records:
        """Charge the plan's entry `name` and any `further`, and give `rows` (one a record) the allowance."""
        mu_squared = 0.0
        for entry in (name, *further):
            if entry not in self._statistics:
                raise PrivacyError(f"The plan has no budget left for '{entry}'.")
            mu_squared += self._statistics.pop(entry)
            self.charged.add(entry)
        members = None if self.people is None else Members.of(People.of(self.people))
        return Records(rows, Allowance(mu_squared), self.stream, members)

    def training(self, name: str | None = None) -> Training:
        """Charge one of the plan's runs of DP-SGD, by default the main one."""
        if (name := name or next(iter(self.plan.trainings), "")) not in self._trainings:
            raise PrivacyError("The plan has no budget left for training.")
        return self._trainings.pop(name)

    def forgo_training(self, statistic: str) -> None:
        """Give up every training, and add what they are worth to the plan's entry `statistic`.

        The plan's guarantee still holds if that choice follows from released values alone.
        """
        if statistic not in self._statistics:
            raise PrivacyError(f"The plan has no budget left for '{statistic}'.")
        self._statistics[statistic] += sum(one.gaussian_worth for one in self._trainings.values())
        self._trainings = {}
