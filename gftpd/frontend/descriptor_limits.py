"""Divides the front end's file descriptors, so that no kind of connection can use them all.

The remaining quarter is for the state store, the credential files, the nodes and the event destinations.
"""

import resource


def get_descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def get_max_control_connections() -> int:
    return get_descriptor_limit() // 2


def get_max_session_sockets() -> int:
    return get_descriptor_limit() // 8


def get_max_admin_connections() -> int:
    return min(get_descriptor_limit() // 8, 128)
