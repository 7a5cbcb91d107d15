from tests.faults.conftest import login, needs_root
from tests.frontend.conftest import stopped_webhook, webhook

__all__ = ["login", "needs_root", "stopped_webhook", "webhook"]
