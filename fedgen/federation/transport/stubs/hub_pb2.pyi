from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_STORED: _ClassVar[Outcome]
    OUTCOME_REJECTED: _ClassVar[Outcome]
    OUTCOME_CLOSED: _ClassVar[Outcome]

class Code(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CODE_FAILED: _ClassVar[Code]
    CODE_OVER_BUDGET: _ClassVar[Code]
    CODE_NOT_PRIVATE: _ClassVar[Code]
    CODE_STRATEGY: _ClassVar[Code]
    CODE_TOO_LARGE: _ClassVar[Code]
    CODE_BAD_JOB: _ClassVar[Code]
    CODE_UNIT: _ClassVar[Code]
    CODE_ROSTER: _ClassVar[Code]
    CODE_READY: _ClassVar[Code]
OUTCOME_UNSPECIFIED: Outcome
OUTCOME_STORED: Outcome
OUTCOME_REJECTED: Outcome
OUTCOME_CLOSED: Outcome
CODE_FAILED: Code
CODE_OVER_BUDGET: Code
CODE_NOT_PRIVATE: Code
CODE_STRATEGY: Code
CODE_TOO_LARGE: Code
CODE_BAD_JOB: Code
CODE_UNIT: Code
CODE_ROSTER: Code
CODE_READY: Code

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PollRequest(_message.Message):
    __slots__ = ("peek",)
    PEEK_FIELD_NUMBER: _ClassVar[int]
    peek: bool
    def __init__(self, peek: bool = ...) -> None: ...

class PollReply(_message.Message):
    __slots__ = ("task", "outcome")
    TASK_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    task: Task
    outcome: Outcome
    def __init__(self, task: _Optional[_Union[Task, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, str]] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("id", "body")
    ID_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    id: str
    body: bytes
    def __init__(self, id: _Optional[str] = ..., body: _Optional[bytes] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("task", "code")
    TASK_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    task: str
    code: Code
    def __init__(self, task: _Optional[str] = ..., code: _Optional[_Union[Code, str]] = ...) -> None: ...

class Announcement(_message.Message):
    __slots__ = ("task", "size", "sha256", "offset")
    TASK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    task: str
    size: int
    sha256: bytes
    offset: int
    def __init__(self, task: _Optional[str] = ..., size: _Optional[int] = ..., sha256: _Optional[bytes] = ..., offset: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("announcement", "data")
    ANNOUNCEMENT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    announcement: Announcement
    data: bytes
    def __init__(self, announcement: _Optional[_Union[Announcement, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("status", "offset", "limit")
    class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INCOMPLETE: _ClassVar[Receipt.Status]
        COMPLETE: _ClassVar[Receipt.Status]
        NOT_WANTED: _ClassVar[Receipt.Status]
        TOO_LARGE: _ClassVar[Receipt.Status]
        CORRUPT: _ClassVar[Receipt.Status]
    INCOMPLETE: Receipt.Status
    COMPLETE: Receipt.Status
    NOT_WANTED: Receipt.Status
    TOO_LARGE: Receipt.Status
    CORRUPT: Receipt.Status
    STATUS_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    status: Receipt.Status
    offset: int
    limit: int
    def __init__(self, status: _Optional[_Union[Receipt.Status, str]] = ..., offset: _Optional[int] = ..., limit: _Optional[int] = ...) -> None: ...

class FileRequest(_message.Message):
    __slots__ = ("name", "sha256", "offset")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    name: str
    sha256: bytes
    offset: int
    def __init__(self, name: _Optional[str] = ..., sha256: _Optional[bytes] = ..., offset: _Optional[int] = ...) -> None: ...

class FileFacts(_message.Message):
    __slots__ = ("offered", "size", "sha256")
    OFFERED_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    offered: bool
    size: int
    sha256: bytes
    def __init__(self, offered: bool = ..., size: _Optional[int] = ..., sha256: _Optional[bytes] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...
