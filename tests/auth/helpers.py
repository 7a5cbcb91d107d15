"""Functions that several auth test modules share."""

from gftpd.auth.tokens.scopes import Activity
from gftpd.auth.x509.credentials import Credential


def get_allowed_activities(authorization, path):
    """Return the names of the activities that an `Authorization` or a `Scope` allows on `path`."""
    return {activity.value for activity in Activity if authorization.allows_activity(activity, path)}


def load_credential(*paths):
    return Credential.from_pem(b"".join(path.read_bytes() for path in paths))
