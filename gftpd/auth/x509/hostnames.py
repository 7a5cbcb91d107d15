"""Matches a host name or an IP address against a certificate."""

from ipaddress import ip_address

from cryptography import x509


def matches_hostname(certificate: x509.Certificate, hostname: str) -> bool:
    """Return whether `certificate` is valid for `hostname`.

    The common name is used only if there is no DNS name among the subject alternative names.
    """
    alternative_names = [
        name
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
    ]
    names = [name.value for name in alternative_names if isinstance(name, x509.DNSName)] or [
        str(name.value).removeprefix("host/").removeprefix("ftp/")
        for name in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    ]
    try:
        address = ip_address(hostname.strip("[]"))
    except ValueError:
        host = hostname.lower().removesuffix(".")
        parent_domain = host.partition(".")[2]
        matching_names = {host, f"*.{parent_domain}"} if "." in parent_domain else {host}
        return any(name.lower() in matching_names for name in names)
    return x509.IPAddress(address) in alternative_names or str(address) in names
