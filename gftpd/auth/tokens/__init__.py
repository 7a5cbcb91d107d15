"""Bearer tokens: JWTs, macaroons and their scopes."""
