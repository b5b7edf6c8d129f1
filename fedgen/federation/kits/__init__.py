"""The folders that a coordinator hands out: certificates, the server's address and the public settings."""

from fedgen.federation.kits.facts import with_facts
from fedgen.federation.kits.provisioning import (
    add_sites,
    as_provisioned,
    is_provisioned,
    provision,
    revoke_sites,
)
from fedgen.federation.kits.reading import ServerKit, SiteKit, read_server_kit, read_site_kit

__all__ = [
    "ServerKit",
    "SiteKit",
    "add_sites",
    "as_provisioned",
    "is_provisioned",
    "provision",
    "read_server_kit",
    "read_site_kit",
    "revoke_sites",
    "with_facts",
]
