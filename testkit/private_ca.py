"""A private CA as ``openssl req -x509`` creates it: without the keyUsage extension."""

import subprocess
from pathlib import Path

_KEY_OPTIONS = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-days", "2")


def write_private_ca(directory: Path) -> tuple[Path, Path]:
    """Return the paths of the CA's certificate, and of a key with its certificate for 127.0.0.1."""

    def create_certificate(name: str, *options: str) -> None:
        command = ["openssl", "req", "-x509", *_KEY_OPTIONS, "-subj", f"/CN={name}", *options]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)

    create_certificate("ca")
    create_certificate(
        "server", "-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1"
    )
    server_path = directory / "server.pem"
    server_path.write_text((directory / "server.key").read_text() + (directory / "server.crt").read_text())
    return directory / "ca.crt", server_path
