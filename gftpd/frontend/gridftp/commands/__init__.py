"""The command handlers. `dispatch` maps each verb to its handler and precondition."""
