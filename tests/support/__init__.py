"""What tests share: real peers, a throw-away PKI, a gftpd process and a raw FTP client."""
