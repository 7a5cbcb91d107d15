"""Helper processes, which run a plugin's `Agent` as the client's Unix account.

A node's `agent_stub` requests a connection to an account's helper (`__main__`) from the privileged
`spawner`, and then calls the helper directly through `rpc`.
"""
