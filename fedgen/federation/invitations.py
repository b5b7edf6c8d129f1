"""When each site is sent the job. With shared noise, a roster's sites wait until all of them are ready.

That keeps an accident from wasting their budgets. It does not bind a server that runs other code.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import cache

from fedgen.config.roster import Roster
from fedgen.federation import messages
from fedgen.federation.grids.base import SiteGrid
from fedgen.federation.transport import Code
from fedgen.formatting import listing
from fedgen.progress import Notice, Progress
from fedgen.runs.folder import RunFolder
from fedgen.runs.result import Status

# The coordinator's, which may change while the server runs.
Rosters = Callable[[], Sequence[Roster]]


class Invitations:
    def __init__(self, grid: SiteGrid, run: RunFolder, rosters: Rosters, progress: Progress) -> None:
        self._grid = grid
        self._run = run
        self._rosters = rosters
        self._request = cache(self._request_for)
        self._warn = cache(lambda text: progress(Notice(f"Warning: {text}.")))

    def due(
        self, unasked: Mapping[str, int], nodes: Mapping[str, int], statuses: MutableMapping[str, Status]
    ) -> dict[str, messages.Request]:
        """For those of the `unasked` that can have it now. One that is not to be awaited gets a status."""
        run = self._run
        if not run.settings.privacy.is_shared:
            return dict.fromkeys(unasked, self._request(None))
        listed = self._rosters()
        for roster in listed:
            if roster not in run.state.rosters:
                self._open_if_ready(roster, unasked, nodes, statuses)
        due = {name: self._request(own) for name in unasked if (own := run.state.roster_of(name))}
        # A site without a roster may yet get one, so it too is asked only once it is there.
        for name in unasked.keys() - due.keys() - {name for roster in listed for name in roster.sites}:
            [code] = self._grid.checks([unasked[name]], self._request(None)).values()
            if code == Code.READY:
                due[name] = self._request(None)
                statuses.pop(name, None)
            elif code:
                statuses[name] = "refused" if code in messages.REFUSALS else "failed"
                self._warn(f"{name} {messages.what_it_did(code)}; the run goes on without it")
        return due

    def _open_if_ready(
        self,
        roster: Roster,
        unasked: Mapping[str, int],
        nodes: Mapping[str, int],
        statuses: MutableMapping[str, Status],
    ) -> None:
        """The run has the roster on disk before any of its sites can be charged."""
        run = self._run
        if not roster.sites.keys() <= nodes.keys():
            return
        if asked := [name for name in roster.sites if name not in unasked or run.state.roster_of(name)]:
            new = "a new job that every site pays for again, and so needs a new --out"
            self._warn(f"this run has asked {listing(asked)} already; their new roster is {new}")
            statuses.update({name: "missing" for name in roster.sites if name not in asked})
            return
        said = self._grid.checks([nodes[name] for name in roster.sites], self._request(roster))
        for node, code in said.items():
            name = self._grid.site_name(node)
            if self._grid.activity(node) == "revoked":
                self._warn(f"{name} is revoked, so its roster cannot begin; fix another. Nothing was spent")
                return
            if code not in (None, Code.READY):
                self._warn(f"{name} {messages.what_it_did(code)}; its roster waits, and has spent nothing")
        if all(code == Code.READY for code in said.values()):
            run.update(rosters=(*run.state.rosters, roster))
            for name in roster.sites:
                statuses.pop(name, None)

    def _request_for(self, roster: Roster | None) -> messages.Request:
        run = self._run
        job = run.settings.job().with_roster(roster).model_dump_json().encode()
        round = run.state.round
        return messages.Request(run.state.id, job, round, run.start(round).read_bytes() if round > 1 else b"")
