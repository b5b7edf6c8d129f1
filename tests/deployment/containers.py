"""docker-compose.yml without Docker: each service is a process on loopback, and each volume a folder."""

import itertools
import re
import shlex

import yaml

from tests.deployment.process_trees import ROOT, active_environment, free_ports, running

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
SERVICES = COMPOSE["services"]
HOST, PORT = "fedgen-server", "8443"


def mounts(service):
    """The volume at each of the service's paths."""
    return {entry.split(":")[1]: entry.split(":")[0] for entry in SERVICES[service]["volumes"]}


def instructions(service, keyword):
    """The words of each such instruction in the service's Dockerfile."""
    text = (ROOT / SERVICES[service]["build"]["dockerfile"]).read_text().replace("\\\n", " ")
    return [line.split()[1:] for line in text.splitlines() if line.startswith(f"{keyword} ")]


def copied(service):
    """The repository's file at each path that a COPY of the image names."""
    return {words[-1]: ROOT / words[-2] for words in instructions(service, "COPY")}


def command(service, variables):
    """As Compose reads it: `${NAME:-default}` filled in, `$$` for `$`, and a lone text split into words."""

    def fill(text):
        return re.sub(
            r"\$\$|\$\{(\w+):-(.*?)\}",
            lambda found: variables.get(found[1], found[2]) if found[1] else "$",
            text,
        )

    given = SERVICES[service]["command"]
    return shlex.split(fill(given)) if isinstance(given, str) else [fill(word) for word in given]


def environment(service):
    entry = SERVICES[service]
    lines = (ROOT / entry["env_file"]).read_text().splitlines() if "env_file" in entry else []
    from_file = dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))
    return from_file | entry.get("environment", {})


class Project:
    """A service's root is a folder with links to its volumes and to the files in its image."""

    def __init__(self, folder, stack, variables):
        self._folder, self._stack, self._variables = folder, stack, variables
        (self._port,) = free_ports(1)
        self._serials = itertools.count()
        for name in COMPOSE["volumes"]:
            self.volume(name).mkdir(parents=True)
        for service in SERVICES:
            volumes = {path: self.volume(name) for path, name in mounts(service).items()}
            settings = {path: file for path, file in copied(service).items() if not path.startswith("/src")}
            for path, target in (volumes | settings).items():
                self._inside(service, path).parent.mkdir(parents=True, exist_ok=True)
                self._inside(service, path).symlink_to(target)
            self._inside(service, "/tmp").mkdir()

    def volume(self, name):
        return self._folder / "volumes" / name

    def start(self, service):
        return self._run(service, command(service, self._variables))

    def is_healthy(self, service):
        form, *words = SERVICES[service]["healthcheck"]["test"]
        assert form == "CMD"
        check = self._run(service, words)
        status = check.process.wait(60)
        check.kill()
        return status == 0

    def strays(self, service):
        """Files outside its volumes and /tmp, where a read-only container could not have put them."""
        root = self._inside(service, "/")
        own = (path for path in root.rglob("*") if not path.is_symlink() and path.is_file())
        return [
            path for path in own if path.resolve().is_relative_to(root) and root / "tmp" not in path.parents
        ]

    def _inside(self, service, path):
        return self._folder / "roots" / service / path.lstrip("/")

    def _run(self, service, words):
        def local(word):
            word = word.replace(HOST, "127.0.0.1").replace(PORT, str(self._port))
            return re.sub(r"(?<!\S)/\S+", lambda found: str(self._inside(service, found[0])), word)

        home = self._inside(service, "/tmp")
        outside = {key: value for key, value in active_environment().items() if not key.startswith("XDG_")}
        variables = outside | {"HOME": str(home)} | environment(service)
        log = self._folder / f"{service}-{next(self._serials)}.log"
        return self._stack.enter_context(running(list(map(local, words)), log, cwd=home, env=variables))
