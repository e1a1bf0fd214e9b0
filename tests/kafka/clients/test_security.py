"""TLS, SASL and ACLs, with both clients on a local broker that has a listener for each protocol."""

import base64
import json
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from kafka import KafkaAdminClient
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    ResourcePattern,
    ResourceType,
)

from streamdrift.config import Config, load_config, parse_config
from streamdrift.errors import InputError, StreamdriftError
from streamdrift.kafka.clients.bounded_reads import read_to_end
from streamdrift.kafka.clients.client import (
    FatalKafkaError,
    KafkaRecord,
    Partition,
    RetriableKafkaError,
    TopicSpec,
)
from streamdrift.kafka.clients.connection import connect_cluster, open_cluster
from streamdrift.kafka.clock import WallClock
from streamdrift.kafka.topics import MonitorTopics, create_missing_topics
from streamdrift.kafka.worker import Worker
from testkit.broker import LocalBroker
from tests.kafka.null_observer import NullObserver

pytestmark = pytest.mark.slow

PASSWORD = "correct-horse-battery"
RESTRICTED_USER = "restricted"  # has only the ACLs that a test grants; "monitor" is a super user
CA_SETTINGS = {"ca": "ca.pem"}
SECURITY_PACKAGE = "org.apache.kafka.common.security"
LOGIN_MODULES = {
    "plain": (
        f'plain.PlainLoginModule required user_monitor="{PASSWORD}" user_{RESTRICTED_USER}="{PASSWORD}"'
    ),
    "scram-sha-256": "scram.ScramLoginModule required",
    "scram-sha-512": "scram.ScramLoginModule required",
    "oauthbearer": 'oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="b"',
}


@dataclass(frozen=True)
class SecureBroker:
    addresses: dict[str, str]  # by listener
    credentials_directory: Path

    def make_config(self, client: str, listener: str, name: str = "secure", **settings: object) -> Config:
        """Return a config for ``listener``, with ``settings`` under [kafka]."""
        settings |= {"bootstrap_servers": self.addresses[listener], "client": client}
        return parse_config({"name": name, "kafka": settings}, self.credentials_directory)


def create_bearer_token(user: str) -> str:
    """Return an unsigned JWT, which Kafka's default validator accepts."""
    header = {"alg": "none"}
    claims = {"sub": user, "iat": int(time.time()) - 60, "exp": int(time.time()) + 3600}
    segments = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode() for part in (header, claims))
    return "".join(segment.rstrip("=") + "." for segment in segments)


def encode_private_key(
    certificate: trustme.LeafCert, encryption: serialization.KeySerializationEncryption
) -> bytes:
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)


def write_credentials(directory: Path) -> None:
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    trustme.CA().cert_pem.write_to_path(directory / "other-ca.pem")

    server_certificate = authority.issue_cert("127.0.0.1")
    server_key = encode_private_key(server_certificate, serialization.NoEncryption())
    (directory / "server.pem").write_bytes(server_key + server_certificate.cert_chain_pems[0].bytes())

    client_certificate = authority.issue_cert("monitor", common_name="monitor")
    encryption = serialization.BestAvailableEncryption(PASSWORD.encode())
    (directory / "client.key").write_bytes(encode_private_key(client_certificate, encryption))
    client_certificate.cert_chain_pems[0].write_to_path(directory / "client.pem")

    (directory / "password").write_text(PASSWORD + "\n")
    (directory / "token").write_text(create_bearer_token("monitor"))


@pytest.fixture(scope="module")
def secure_broker(tmp_path_factory: pytest.TempPathFactory) -> Iterator[SecureBroker]:
    directory = tmp_path_factory.mktemp("credentials")
    write_credentials(directory)
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": directory / "server.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": directory / "ca.pem",
        "ssl.principal.mapping.rules": "RULE:.*CN=([a-z]+).*/$1/,DEFAULT",
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:monitor",
    }
    for mechanism, module in LOGIN_MODULES.items():
        properties[f"listener.name.sasl_ssl.{mechanism}.sasl.jaas.config"] = f"{SECURITY_PACKAGE}.{module};"
    scram_users = [f"--add-scram=SCRAM-SHA-{bits}=[name=monitor,password={PASSWORD}]" for bits in (256, 512)]
    with LocalBroker(
        listeners=("SSL", "SASL_SSL"), properties=properties, storage_format_options=scram_users
    ) as broker:
        yield SecureBroker(broker.addresses, directory)


class TokenRequestHandler(BaseHTTPRequestHandler):
    """An OAuth token endpoint that accepts only the user "monitor" and the scope "kafka"."""

    def do_POST(self) -> None:
        request_body = self.rfile.read(int(self.headers["Content-Length"]))
        expected_authorization = "Basic " + base64.b64encode(f"monitor:{PASSWORD}".encode()).decode()
        is_valid = (
            self.headers["Authorization"] == expected_authorization
            and request_body == b"grant_type=client_credentials&scope=kafka"
        )
        self.send_response(200 if is_valid else 401)
        self.end_headers()
        response_body = {"access_token": create_bearer_token("monitor"), "expires_in": 600}
        self.wfile.write(json.dumps(response_body).encode())


@pytest.fixture
def token_url() -> Iterator[str]:
    with HTTPServer(("127.0.0.1", 0), TokenRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{server.server_port}/token"
        server.shutdown()


def assert_round_trip(config: Config) -> None:
    with closing(connect_cluster(config)) as cluster:
        create_missing_topics(cluster, [TopicSpec(config.name, 1, {})])
        cluster.send_records([KafkaRecord(config.name, None, b"hello")])
        assert next(read_to_end(cluster, Partition(config.name, 0))).values == [b"hello"]


def grant_access(
    admin: KafkaAdminClient, resource_type: str, name: str, *operations: str, is_prefix: bool = False
) -> None:
    """Allow ``RESTRICTED_USER`` the ``operations`` on the resource ``name``."""
    pattern_type = ACLResourcePatternType["PREFIXED" if is_prefix else "LITERAL"]
    pattern = ResourcePattern(ResourceType[resource_type], name, pattern_type)
    acls = [
        ACL(f"User:{RESTRICTED_USER}", "*", ACLOperation[operation], ACLPermissionType.ALLOW, pattern)
        for operation in operations
    ]
    assert not admin.create_acls(acls)["failed"]


def test_mutual_tls_with_encrypted_key(secure_broker, client, unique_name):
    tls = {"ca": "ca.pem", "certificate": "client.pem", "key": "client.key", "key_password_file": "password"}
    assert_round_trip(secure_broker.make_config(client, "SSL", unique_name, tls=tls))


def test_password_from_file(secure_broker, client, unique_name):
    sasl = {"mechanism": "SCRAM-SHA-256", "username": "monitor", "password_file": "password"}
    assert_round_trip(secure_broker.make_config(client, "SASL_SSL", unique_name, tls=CA_SETTINGS, sasl=sasl))


def test_password_from_environment_variable(secure_broker, client, unique_name, monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", PASSWORD)
    config_path = secure_broker.credentials_directory / f"{unique_name}.toml"
    config_path.write_text(f"""
        name = "{unique_name}"
        [kafka]
        bootstrap_servers = "{secure_broker.addresses["SASL_SSL"]}"
        client = "{client}"
        tls.ca = "ca.pem"
        sasl = {{ mechanism = "SCRAM-SHA-512", username = "monitor", password = "${{KAFKA_PASSWORD}}" }}
    """)
    config = load_config(config_path)
    assert PASSWORD not in repr(config)
    assert_round_trip(config)


@pytest.mark.extended
def test_oauth_with_token_file_or_token_url(secure_broker, client, unique_name, token_url):
    file_sasl = {"mechanism": "OAUTHBEARER", "token_file": "token"}
    url_sasl = {
        "mechanism": "OAUTHBEARER",
        "token_url": token_url,
        "username": "monitor",
        "password": PASSWORD,
        "scope": "kafka",
    }
    for index, sasl in enumerate([file_sasl, url_sasl]):
        name = f"{unique_name}-{index}"
        assert_round_trip(secure_broker.make_config(client, "SASL_SSL", name, tls=CA_SETTINGS, sasl=sasl))
    with pytest.raises(RetriableKafkaError, match=r"token_url returned no access token.*401"):
        connect_cluster(secure_broker.make_config(client, "SASL_SSL", sasl=url_sasl | {"password": "wrong"}))


@pytest.mark.parametrize(
    ("ca_file", "password", "expected_error"),
    [
        ("ca.pem", "wrong-secret", r"(invalid credentials|disconnected).*\[kafka.sasl\]"),
        ("other-ca.pem", PASSWORD, "certificate verify"),
    ],
)
def test_connection_error_includes_cause_but_not_password(
    secure_broker, client, ca_file, password, expected_error
):
    sasl = {"mechanism": "SCRAM-SHA-256", "username": "monitor", "password": password}
    tls = {"ca": ca_file}
    config = secure_broker.make_config(client, "SASL_SSL", tls=tls, sasl=sasl, connect_timeout="1.5s")
    with pytest.raises(StreamdriftError, match=expected_error) as error_info:
        connect_cluster(config)
    assert password not in str(error_info.value)


def test_documented_acls_are_sufficient_and_missing_topics_are_listed(secure_broker, client, unique_name):
    sasl = {"mechanism": "PLAIN", "username": RESTRICTED_USER, "password_file": "password"}
    config = secure_broker.make_config(
        client, "SASL_SSL", unique_name, tls=CA_SETTINGS, sasl=sasl, start="earliest"
    )
    topics = MonitorTopics.from_config(config)
    internal_prefix = f"{unique_name}.streamdrift."
    with (
        KafkaAdminClient(bootstrap_servers=secure_broker.addresses["PLAINTEXT"]) as admin,
        closing(connect_cluster(secure_broker.make_config(client, "PLAINTEXT"))) as admin_cluster,
    ):
        grant_access(admin, "TOPIC", topics.events, "READ")
        grant_access(admin, "TOPIC", internal_prefix, "READ", "WRITE", "DESCRIBE_CONFIGS", is_prefix=True)
        for output_topic in (topics.alerts, topics.retrain, topics.dead_letters):
            grant_access(admin, "TOPIC", output_topic, "WRITE")
        grant_access(admin, "GROUP", f"streamdrift.{unique_name}", "READ")
        grant_access(admin, "TRANSACTIONAL_ID", f"streamdrift.{unique_name}.", "WRITE", is_prefix=True)
        create_missing_topics(admin_cluster, [TopicSpec(topics.events, 1, {})])
        admin_cluster.send_records([KafkaRecord(topics.events, None, b"not json")])

        with pytest.raises(StreamdriftError, match=f"--topic {topics.state} .*cleanup.policy=compact"):
            Worker(config, None, connect_cluster, WallClock(), NullObserver())
        create_missing_topics(admin_cluster, topics.output_topic_specs)
        dead_letter_partition = Partition(topics.dead_letters, 0)
        deadline = time.monotonic() + 60
        with closing(Worker(config, None, connect_cluster, WallClock(), NullObserver())) as worker:
            while not list(read_to_end(admin_cluster, dead_letter_partition)):
                assert time.monotonic() < deadline
                worker.run_iteration()
        with pytest.raises(FatalKafkaError, match="lists the ACLs"), open_cluster(config) as cluster:
            list(read_to_end(cluster, dead_letter_partition))


@pytest.mark.parametrize(
    ("kafka_settings", "expected_error"),
    [
        ({"tls": {"ca": "absent.pem"}}, "cannot use kafka.tls.ca, .*absent.pem"),
        ({"tls": {"certificate": "client.pem", "key": "client.key"}}, "needs kafka.tls.key_password"),
        (
            {"sasl": {"mechanism": "PLAIN", "username": "u", "password_file": "absent"}},
            "cannot read the secret",
        ),
    ],
)
def test_invalid_credential_file_raises_input_error(secure_broker, client, kafka_settings, expected_error):
    with pytest.raises(InputError, match=expected_error):
        connect_cluster(secure_broker.make_config(client, "SSL", **kafka_settings))
