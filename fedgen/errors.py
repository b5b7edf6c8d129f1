"""The errors that fedgen raises on purpose."""

OUT_OF_MEMORY = "Memory ran out; lower data.size or sampling.count, free some, or on a GPU use device=cpu"


class FedgenError(Exception):
    """Something that the user can put right. The message is one sentence with the cause and the remedy."""


class FedgenWarning(UserWarning):
    """Something that the command line would warn of. The call goes on."""


class PrivacyError(FedgenError):
    """A step was refused because it would break the privacy guarantee."""


class ReleaseError(FedgenError):
    """A release is damaged, or does not belong to this job."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a class of its own on a GPU, and a plain RuntimeError on a CPU."""
    return type(error).__name__.endswith("MemoryError") or "DefaultCPUAllocator" in str(error)


def summary(error: BaseException) -> str:
    """An exception from a library or from the user's code, in one line."""
    text = " ".join(str(error).split())[:300].rstrip(".")
    return OUT_OF_MEMORY if is_out_of_memory(error) else f"{type(error).__name__}: {text}".removesuffix(": ")
