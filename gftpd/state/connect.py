"""Creates the database that a configuration selects. psycopg is optional, so it is imported on use."""

from contextlib import closing
from pathlib import Path

from gftpd.config.cluster import ClusterSection
from gftpd.config.endpoint import Config
from gftpd.config.load import ConfigError, wrap_config_errors
from gftpd.state.database import Database, SqliteDatabase
from gftpd.state.migrations import check_schema_version


def create_database(config: Config) -> Database:
    """Return the database of the state store, which is not yet connected."""
    if config.cluster.database is None:
        return SqliteDatabase(Path(config.state_dir))
    return create_cluster_database(config.cluster, config.cluster.lease_timeout)


def create_cluster_database(settings: ClusterSection, timeout: float) -> Database:
    """Raise ConfigError if the URL is malformed or psycopg is missing."""
    try:
        from gftpd.state.postgres import PostgresDatabase
    except ImportError as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"cluster.database: requires `pip install 'gftpd[cluster]'` ({cause})") from None
    with wrap_config_errors("cluster.database", ValueError):
        return PostgresDatabase(settings.database or "", timeout)


def check_cluster_database(config: Config) -> None:
    """Raise `Failure` unless this release can use `cluster.database`. It changes nothing there."""
    with closing(create_database(config)) as database, database.begin_transaction(is_durable=False):
        if database.execute("SELECT to_regclass('migrations')") != [(None,)]:
            check_schema_version(database)
