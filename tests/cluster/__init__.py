"""Several endpoints as one service, on real PostgreSQL and HAProxy."""
