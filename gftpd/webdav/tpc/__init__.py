"""COPY: within this endpoint, or as a third-party pull or push."""
