"""X.509 certificates, proxies, CRLs and VOMS attributes."""
