"""Collecting releases: each is stored and checked on arrival, until all have answered or time is up."""

import math
import time

from flwr.app import Message

from fedgen.errors import FedgenError, ReleaseError
from fedgen.federation import messages
from fedgen.federation.grids.base import SiteGrid
from fedgen.federation.invitations import Invitations, Rosters
from fedgen.formatting import counted, listing
from fedgen.progress import Notice, Progress, Step
from fedgen.runs.checks import verdict
from fedgen.runs.folder import RunFolder
from fedgen.runs.result import Status
from fedgen.runs.rosters import lacking

SITES_TASK = "Training at the sites"


def collect(grid: SiteGrid, run: RunFolder, rosters: Rosters, progress: Progress) -> dict[str, Status]:
    """Each site's part in one round. One that refused or failed may come back while others are awaited."""
    limits = run.settings.server
    deadline = time.monotonic() + (limits.deadline or math.inf)
    collection = _Collection(grid, run, rosters, progress)
    collection.invite()
    run.note_activity(collection.activity())
    if run.state.answered:
        stored = len(run.state.answered)
        sites = len(collection.nodes)
        progress(Notice(f"Carrying on: {stored} of {sites} releases are stored already."))
    while (awaited := collection.awaited()) and time.monotonic() < deadline:
        progress(collection.step(len(awaited)))
        for reply in grid.pull_messages(list(collection.asked.values())):
            collection.receive(reply)
        collection.invite()
        run.note_activity(collection.activity())
    if awaited:
        progress(Notice(f"Warning: the deadline has passed without an answer from {listing(awaited)}."))
    progress(collection.step(0))

    statuses = {name: collection.status(name) or "missing" for name in sorted(collection.nodes)}
    run.note_activity(statuses)
    uploaded = {name for name, status in statuses.items() if status == "ok"}
    for roster in run.state.rosters if run.settings.sampling.unmask else ():
        if 0 < len(uploaded & roster.sites.keys()) < len(roster.sites):
            raise FedgenError(lacking(roster, uploaded, run.settings.privacy.epsilon))
    usable = len(uploaded)
    if not usable:
        raise FedgenError("No site sent a usable release; put right the cause and repeat the command.")
    if usable < limits.quorum:
        raise FedgenError(
            f"The run has {counted(usable, 'usable release')}, and server.quorum is {limits.quorum}; "
            "repeat the command to wait for more, or lower that setting."
        )
    return statuses


class _Collection:
    """`asked` has the message of each site that may still send a release. The `unasked` have none yet."""

    def __init__(self, grid: SiteGrid, run: RunFolder, rosters: Rosters, progress: Progress) -> None:
        self._grid = grid
        self._run = run
        self._progress = progress
        self._invitations = Invitations(grid, run, rosters, progress)
        self.unasked: dict[str, int] = {}
        self.nodes: dict[str, int] = {}
        self.asked: dict[str, str] = {}
        self.statuses: dict[str, Status] = {}

    def status(self, name: str) -> Status | None:
        return "revoked" if self._doing(name) == "revoked" else self.statuses.get(name)

    def step(self, awaited: int) -> Step:
        sites = len(self.nodes)
        return Step(SITES_TASK, self._run.state.round * sites - awaited, self._run.settings.rounds * sites)

    def activity(self) -> dict[str, str]:
        """For `fedgen status`."""
        awaited = set(self.awaited())
        return {
            name: self._doing(name) if name in awaited else self.status(name) or "missing"
            for name in self.nodes
        }

    def awaited(self) -> list[str]:
        back = ("refused", "failed", "missing")
        return [
            name
            for name in (*self.asked, *self.unasked)
            if (status := self.status(name)) is None
            or (status in back and self._doing(name) in ("training", "uploading"))
        ]

    def invite(self) -> None:
        """Send the job to the sites that can have it by now."""
        self._add_new_sites()
        due = self._invitations.due(self.unasked, self.nodes, self.statuses)
        jobs = (messages.job_message(self.unasked.pop(name), request) for name, request in due.items())
        self.asked |= zip(due, self._grid.push_messages(jobs) if due else (), strict=True)

    def _add_new_sites(self) -> None:
        run = self._run
        present = self._grid.get_node_ids()
        if len(present) == len(self.nodes):
            return
        new = {name: node for node in present if (name := self._grid.site_name(node)) not in self.nodes}
        self.nodes |= new
        if run.state.round > 1:
            # It is too late to join, or to come back.
            self.statuses |= {
                name: run.state.dropped.get(name, "missing") for name in new.keys() - run.state.sent.keys()
            }
            new = {name: node for name, node in new.items() if name not in self.statuses}
        elif (earlier := run.state.sites) and [*earlier.values()].count("ok") >= run.settings.server.quorum:
            # Those who were not in the finished run may come now, but are not waited for again.
            self.statuses |= {
                name: earlier[name] for name in new if earlier.get(name, "revoked") != "revoked"
            }
        # A site that has answered is never asked again: a simulated one might compute a second release.
        answered = [name for name in new if name in run.state.answered or run.release(name).exists()]
        self.unasked |= {name: node for name, node in new.items() if name not in answered}
        for name in answered:
            self._judge(name)

    def receive(self, reply: Message) -> None:
        name = self._grid.site_name(reply.metadata.src_node_id)
        if reply.has_error():
            code = messages.read_code(reply)
            self.statuses[name] = "refused" if code in messages.REFUSALS else "failed"
            then = (
                "its roster needs its upload"
                if self._run.state.roster_of(name)
                else "the run goes on without it"
            )
            self._progress(Notice(f"Warning: {name} {messages.what_it_did(code)}; {then}."))
            return
        del self.asked[name]
        try:
            self._grid.store_release(reply, self._run.release(name))
        except ReleaseError as error:
            self._progress(Notice(f"Warning: {name} is left out, because {error}."))
            self.statuses[name] = "rejected"
        else:
            self._judge(name)

    def _doing(self, name: str) -> str:
        return self._grid.activity(self.nodes[name])

    def _judge(self, name: str) -> None:
        if name not in self._run.state.answered:
            self._run.update(answered=(*self._run.state.answered, name))
        self.statuses[name] = verdict(self._run, name, self._progress)
        if self.statuses[name] != "ok" or self._run.state.round == self._run.settings.rounds:
            self._grid.acknowledge(self.nodes[name], self.statuses[name])
