"""The storage back ends that ship with gftpd. Of gftpd they import only `gftpd.dsi`."""
