"""The GridFTP server: control connections and their commands."""
