"""Replicates the bans and the account rules to the nodes, so that a bearer token costs no request."""

from gftpd.auth.identity_mapper import IdentityMapper
from gftpd.frontend.nodes.connection import NodeConnection
from gftpd.frontend.nodes.pool import NodePool
from gftpd.frontend.reactor_utils import run_in_thread, sleep
from gftpd.ipc.messages import SetTokenRules
from gftpd.runtime.log import log_bug

_POLL_SECONDS = 1.0
_CONFIRMATION_DELAY_SECONDS = 0.5


class TokenRulePublisher:
    def __init__(self, mapper: IdentityMapper, pool: NodePool) -> None:
        self._mapper, self._pool = mapper, pool
        self._rules = self._load_rules()

    def send_rules(self, node: NodeConnection) -> None:
        node.send(self._rules)

    async def publish_forever(self) -> None:
        """Send each change to all nodes. It is read twice, since a file may be half rewritten in place."""
        while True:
            await sleep(_POLL_SECONDS)
            try:
                if await run_in_thread(self._load_rules) != self._rules:
                    await sleep(_CONFIRMATION_DELAY_SECONDS)
                    self._rules = await run_in_thread(self._load_rules)
                    self._pool.broadcast_message(self._rules)
            except Exception as error:
                log_bug(error)

    def _load_rules(self) -> SetTokenRules:
        return SetTokenRules(self._mapper.ban_file.get_bans(), self._mapper.get_account_rules())
