"""A Schema Registry on loopback, with the subset of the REST API that Confluent's client uses."""

import json
import ssl
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

type JsonObject = dict[str, Any]
# The HTTP status and the body. A body of bytes is sent as it is.
type Response = tuple[int, JsonObject | bytes]

_POLL_INTERVAL_SECONDS = 0.01


class MockRegistry(ThreadingHTTPServer):
    """Serves at ``url`` from construction until ``close``."""

    def __init__(self, tls_context: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        if tls_context:
            self.socket = tls_context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{self.server_port}"
        self.schemas: list[JsonObject] = []
        self.request_paths: list[str] = []
        # If set, the response to every request.
        self.forced_response: Response | None = None
        # If set, the Authorization header that every request must have.
        self.required_authorization: str | None = None
        threading.Thread(target=self.serve_forever, args=(_POLL_INTERVAL_SECONDS,), daemon=True).start()

    def register_schema(self, subject: str, schema: JsonObject) -> JsonObject:
        """Return the entry for ``schema``, and add it as the subject's next version if it is new."""
        versions = [entry for entry in self.schemas if entry["subject"] == subject]
        for entry in versions:
            if entry["schema"] == schema["schema"]:
                return entry
        schema_id = len(self.schemas) + 1
        guid = str(uuid.UUID(int=schema_id))
        entry = {**schema, "id": schema_id, "guid": guid, "subject": subject, "version": len(versions) + 1}
        self.schemas.append(entry)
        return entry

    def register_wire_prefix(self, schema: JsonObject | str, schema_type: str = "AVRO") -> bytes:
        """Register ``schema``, and return the magic byte and schema id that precede its payloads."""
        text = schema if isinstance(schema, str) else json.dumps(schema)
        entry = self.register_schema("any", {"schema": text, "schemaType": schema_type})
        return b"\0" + entry["id"].to_bytes(4)

    def find_schema(self, query: dict[str, list[str]], **criteria: str) -> Response:
        """Respond with the first entry whose fields equal ``criteria``."""
        for entry in self.schemas:
            if all(str(entry[key]) == value for key, value in criteria.items()):
                # The real registry returns Protobuf as source text unless format=serialized is requested.
                if entry.get("schemaType") == "PROTOBUF" and query.get("format") != ["serialized"]:
                    return 200, {**entry, "schema": 'syntax = "proto3";'}
                return 200, entry
        return 404, {"error_code": 40403, "message": "Schema not found"}

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _RequestHandler(BaseHTTPRequestHandler):
    server: MockRegistry

    def do_GET(self) -> None:
        self.server.request_paths.append(self.path)
        status, body = self.server.forced_response or self._route_request()
        encoded_body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(encoded_body)))
        self.end_headers()
        self.wfile.write(encoded_body)

    do_POST = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Disable the access log."""

    def _route_request(self) -> Response:
        registry = self.server
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if registry.required_authorization not in (None, self.headers.get("Authorization")):
            return 401, {"error_code": 401, "message": "Unauthorized"}
        match [unquote(part) for part in url.path.strip("/").split("/")]:
            case ["schemas", "ids", schema_id] if int(schema_id) < 2**31:
                return registry.find_schema(query, id=schema_id)
            case ["schemas", "guids", guid]:
                return registry.find_schema(query, guid=guid)
            case ["subjects", subject, "versions", version]:
                return registry.find_schema(query, subject=subject, version=version)
            case ["subjects", subject] | ["subjects", subject, "versions"]:
                return 200, registry.register_schema(subject, json.loads(request_body))
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
