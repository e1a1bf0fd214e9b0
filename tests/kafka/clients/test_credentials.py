"""Loading of broker credentials."""

from streamdrift.config import parse_config
from streamdrift.kafka.clients.credentials import read_sasl_password


def test_bom_and_crlf_are_stripped_from_password_file(tmp_path):
    (tmp_path / "password").write_text("hunter2\r\n", encoding="utf-8-sig")
    sasl = {"mechanism": "PLAIN", "username": "u", "password_file": "password"}
    config = parse_config({"kafka": {"sasl": sasl}}, tmp_path)
    assert read_sasl_password(config.kafka.sasl) == "hunter2"
