"""The Flower ClientApp: a site answers a job with one release."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedgen import release
from fedgen.config.settings import Job
from fedgen.data.images import ImageSet
from fedgen.devices import choose_device, one_thread
from fedgen.errors import FedgenError
from fedgen.federation import messages
from fedgen.privacy.account import Account
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.plan import Plan
from fedgen.privacy.randomness import SecretStream
from fedgen.strategies import STRATEGIES
from fedgen.strategies.base import SiteWork


def _ignore(done: float) -> None:
    """Report nothing."""


@dataclass(frozen=True)
class Site:
    """One holder of private images. Only a simulated site may lack a `state` folder for its account."""

    name: str
    data: ImageSet
    state: Path | None = None
    device: str = "auto"
    on_step: Callable[[float], None] = _ignore

    def __call__(self, message: Message, context: Context) -> Message:
        """Handle a message. Unlike a ClientApp, a site can be pickled and sent to a worker."""
        return client_app(lambda _: self)(message, context)

    def answer(self, job_id: str, job: Job) -> bytes:
        if (self.data.classes, self.data.size, self.data.channels) != (job.classes, job.size, job.channels):
            raise FedgenError("The job's classes, size or channels are not those that the site loaded.")
        plan = STRATEGIES[job.strategy].plan(job)
        if self.state is None:
            return self._train(job, plan)
        return Account(self.state).release_once(
            job_id + job.model_dump_json(), self.data.fingerprint(), plan, lambda: self._train(job, plan)
        )

    def _train(self, job: Job, plan: Plan) -> bytes:
        repeatable = job.privacy.reproducible
        stream = SecretStream.guessable(job.seed, self.name) if repeatable else SecretStream()
        work = SiteWork(job, self.data, Ledger(plan, stream), choose_device(self.device), self.on_step)
        with one_thread() if repeatable else nullcontext():
            return release.pack(self.name, job, plan, STRATEGIES[job.strategy].site(work))


def client_app(find_site: Callable[[Context], Site]) -> ClientApp:
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        return messages.release_message(find_site(context).answer(*messages.read_job(message)), message)

    return app
