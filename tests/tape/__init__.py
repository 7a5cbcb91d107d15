"""The tape features: the `hsm` plugin, Glacier, the Tape REST API and SITE STAGE."""
