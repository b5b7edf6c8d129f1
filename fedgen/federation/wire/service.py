"""The RPCs, each behind the gate.

Every handler takes its request as a stream, which on the wire is the same. gRPC would otherwise wait for
the request, on one of the server's threads, before the gate had seen who is calling.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import grpc

from fedgen.federation.wire.board import Board
from fedgen.federation.wire.gate import Call, Gate
from fedgen.federation.wire.shelf import Shelf
from fedgen.federation.wire.spool import Spool
from fedgen.federation.wire.stubs import hub_pb2 as pb
from fedgen.federation.wire.terms import CODES, Code, Task

SERVICE = pb.DESCRIPTOR.services_by_name["Hub"]


def service(gate: Gate, board: Board, spool: Spool, shelf: Shelf) -> grpc.GenericRpcHandler:
    behaviours: dict[str, Callable[[Call, Any], Any]] = {
        "Poll": partial(_poll, board),
        "Decline": partial(_decline, board),
        "Upload": spool.receive,
        "Describe": shelf.describe,
        "Fetch": shelf.fetch,
        "Confirm": shelf.confirm,
    }
    handlers = {name: _guarded(name, behaviour, gate, board) for name, behaviour in behaviours.items()}
    return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)


def _guarded(
    name: str, behaviour: Callable[[Call, Any], Any], gate: Gate, board: Board
) -> grpc.RpcMethodHandler:
    method = SERVICE.methods_by_name[name]

    def replies(requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        with gate.admit(name, context) as call:
            board.greet(call.site)
            request = requests if name == "Upload" else next(requests, None)
            if request is None:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "")
            call.check()
            reply = behaviour(call, request)
            yield from reply if name == "Fetch" else [reply]

    return grpc.stream_stream_rpc_method_handler(
        replies, getattr(pb, method.input_type.name).FromString, lambda reply: reply.SerializeToString()
    )


def _poll(board: Board, call: Call, request: pb.PollRequest) -> pb.PollReply:
    found = board.next(call.site, wait=not request.peek)
    call.check()
    if found is None:
        return pb.PollReply()
    if not request.peek and call.context.is_active():
        board.delivered(call.site, found)
    if isinstance(found, Task):
        return pb.PollReply(task=pb.Task(id=found.id, body=found.body))
    return pb.PollReply(outcome=f"OUTCOME_{found.name}")


def _decline(board: Board, call: Call, refusal: pb.Refusal) -> pb.Empty:
    board.decline(call.site, refusal.task, CODES.get(refusal.code, Code.FAILED))
    return pb.Empty()
