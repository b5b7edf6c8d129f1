"""Tasks, answers and files between a server and its sites, over gRPC with mutual TLS."""

from fedgen.federation.transport.client import Connection
from fedgen.federation.transport.protocol import CHECKING, Answer, Code, Outcome, Task, UploadTooLarge
from fedgen.federation.transport.server import Hub

__all__ = ["CHECKING", "Answer", "Code", "Connection", "Hub", "Outcome", "Task", "UploadTooLarge"]
