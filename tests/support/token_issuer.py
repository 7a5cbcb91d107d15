"""A token issuer on loopback."""

import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tests.support.processes import DEFAULT_TIMEOUT_SECONDS

KEYS = {"RS256": rsa.generate_private_key(65537, 2048), "ES256": ec.generate_private_key(ec.SECP256R1())}
DISCOVERY_PATH = "/vo/.well-known/openid-configuration"


class _IssuerHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.can_respond.wait(DEFAULT_TIMEOUT_SECONDS)
        document = self.server.documents.get(self.path)
        self.send_response(404 if document is None else 200)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


class LocalIssuer(HTTPServer):
    """A context manager. Key ids are the algorithm names, and tokens are issued at `now`."""

    def __init__(self, pki, now=None):
        super().__init__(("127.0.0.1", 0), _IssuerHandler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(pki.host_cert, pki.host_key)
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"https://127.0.0.1:{self.server_port}/vo"
        self.now, self.requests, self.can_respond = now or int(time.time()), [], threading.Event()
        self.can_respond.set()
        self.documents = {DISCOVERY_PATH: {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}}
        self.publish_keys(*KEYS)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005]).start()
        return self

    def __exit__(self, *_):
        self.can_respond.set()
        self.shutdown()
        self.server_close()

    def publish_keys(self, *names):
        keys = [
            jwt.get_algorithm_by_name(name).to_jwk(KEYS[name].public_key(), as_dict=True) | {"kid": name}
            for name in names
        ]
        self.documents["/vo/keys"] = {"keys": keys}

    def issue_token(self, changes=None, algorithm="ES256", key=None, kid=None):
        claims = {"iss": self.url, "sub": "u1", "aud": "se.example.org", "iat": self.now, "jti": "1"}
        claims |= {"exp": self.now + 600, "wlcg.ver": "1.0", "scope": "storage.read:/"} | (changes or {})
        claims = {name: value for name, value in claims.items() if value is not None}
        key = key or KEYS.get(algorithm)
        jwk = key and jwt.PyJWK(jwt.get_algorithm_by_name(algorithm).to_jwk(key, as_dict=True), algorithm)
        return jwt.encode(claims, jwk, algorithm, {"kid": kid or algorithm})
