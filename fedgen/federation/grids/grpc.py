"""The grid of a deployment: sites dial in over mutual TLS, and run only their own installed code."""

import time
from collections.abc import Iterable
from pathlib import Path

from flwr.app import Message

from fedgen import files
from fedgen.federation import messages
from fedgen.federation.grids.base import SiteGrid
from fedgen.federation.kits import ServerKit
from fedgen.federation.transport import CHECKING, Code, Hub, Outcome, Task
from fedgen.formatting import listing, size
from fedgen.progress import Notice, Progress
from fedgen.runs.result import Status

_PULL_SECONDS = 0.25
_SECONDS_BETWEEN_SUMMARIES = 60.0
_STAGES = {
    "absent": "not connected",
    "connected": "connected",
    "ready": "ready",
    "working": "training",
    "uploading": "uploading",
}
_OUTCOMES = {"ok": Outcome.STORED, "rejected": Outcome.REJECTED}


class GrpcGrid(SiteGrid):
    """It carries jobs and releases, and no other message. The `hub` outlives it, to tell sites the outcome.

    A message can have several replies: codes, and then a release if the site comes back.
    """

    def __init__(self, hub: Hub, kit: ServerKit, uploads: Path, progress: Progress) -> None:
        super().__init__()
        self._hub = hub
        self._kit = kit
        self._progress = progress
        self._uploads = uploads
        self._task = ""
        self._shown: dict[str, str] = {}
        self._allowed: set[str] = set()
        self._checking: set[str] = set()
        self._summarised = time.monotonic()

    def get_node_ids(self) -> list[int]:
        """Sites that are added to the kit while the server runs appear here."""
        self._allowed = set(self._kit.sites())
        self._add_sites(sorted((self._allowed | set(self._kit.revoked())) - set(self._names.values())))
        return super().get_node_ids()

    def activity(self, node_id: int) -> str:
        if (name := self.site_name(node_id)) not in self._allowed:
            return "revoked"
        return _STAGES.get(self._shown.get(name, "absent"), "uploading")

    def push_messages(self, sent: Iterable[Message]) -> list[str]:
        ids = super().push_messages(sent)
        for one in ids:
            self._checking.discard(self._receiver(one))
            self._hub.tasks.post(self._receiver(one), self._offered(messages.read_job(self._unanswered[one])))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        awaited = {self._receiver(one): one for one in self._awaited(message_ids)}
        answers = self._hub.tasks.take(_PULL_SECONDS)
        self._show_stages(self._checking | set(awaited))
        replies = []
        for answer in answers:
            if answer.site not in awaited or answer.task != self._task:
                continue
            if isinstance(answer.content, Code):
                replies.append(messages.code_message(answer.content, self._unanswered[awaited[answer.site]]))
            else:
                request = self._unanswered.pop(awaited.pop(answer.site))
                replies.append(messages.reply(request, file=str(answer.content)))
        return replies

    def checks(self, node_ids: Iterable[int], request: messages.Request) -> dict[int, Code | None]:
        task = Task.of(request.id, CHECKING, request.job)
        names = {node: self.site_name(node) for node in node_ids}
        for name in names.values():
            self._hub.tasks.post(name, task)
        self._checking.update(names.values())
        return {node: self._hub.tasks.said(name) for node, name in names.items()}

    def store_release(self, reply: Message, path: Path) -> None:
        files.move(Path(messages.read(reply, "file", str)), path)
        name = self.site_name(reply.metadata.src_node_id)
        self._progress(Notice(f"{name}: stored, {size(path.stat().st_size)}"))

    def acknowledge(self, node_id: int, status: Status) -> None:
        self._hub.tasks.post(self.site_name(node_id), _OUTCOMES.get(status, Outcome.CLOSED))

    def _offered(self, request: messages.Request) -> Task:
        """A round's start is too large for a task, so sites fetch it."""
        task = Task.of(request.id, request.round, request.job)
        if request.start and task.id != self._task:
            files.write_bytes(start := self._uploads / "start" / "weights", request.start)
            self._hub.downloads.offer(task.id, start)
        self._task = task.id
        return task

    def _show_stages(self, awaited: set[str]) -> None:
        tasks = self._hub.tasks
        stages = {
            name: "ready" if tasks.said(name) == Code.READY else tasks.stage(name)
            for name in sorted(awaited & self._allowed)
        }
        for name, stage in stages.items():
            if stage in _STAGES and stage != self._shown.get(name, "absent"):
                self._progress(Notice(f"{name}: {_STAGES[stage]}"))
        self._shown |= stages
        if time.monotonic() - self._summarised > _SECONDS_BETWEEN_SUMMARIES:
            self._summarised = time.monotonic()
            groups = {words: [n for n in stages if stages[n] == stage] for stage, words in _STAGES.items()}
            parts = (f"{listing(names)} ({words})" for words, names in groups.items() if names)
            self._progress(Notice(f"Waiting for {'; '.join(parts)}."))
