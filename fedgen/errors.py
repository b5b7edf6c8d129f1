"""The errors that fedgen raises on purpose."""


class FedgenError(Exception):
    """Something that the user can put right. The message is one sentence with the cause and the remedy."""


class PrivacyError(FedgenError):
    """A step was refused because it would break the privacy guarantee."""


class ReleaseError(FedgenError):
    """A release is damaged, or does not belong to this job."""
