"""Renders a template as one self-contained HTML file, whose Content Security Policy blocks all requests.

This module finds ``assets/`` through ``__package__``, so the two must stay in the same package.
"""

import base64
import functools
import gzip
import hashlib
import threading
from importlib.resources import files

import jinja2
import orjson
from markupsafe import Markup

from streamdrift.report.formatting import format_display_number, truncate_middle

# Characters per interpolated string, so that long names in the input cannot inflate the page.
_MAX_STRING_LENGTH = 600
_SCRIPT_NAMES = ("charts.js", "page.js")  # concatenated into one module


def render_document(
    template_name: str, chart_data: object, *, is_live: bool = False, **template_context: object
) -> str:
    """Return the HTML of a template in ``assets/``. ``chart_data`` is embedded as JSON for the scripts.

    With ``is_live``, the page may connect to its own server.
    """
    compressed_plotly, plotly_hash = _load_plotly()
    chart_script = "\n".join(
        (files(__package__) / "assets" / name).read_text(encoding="utf-8") for name in _SCRIPT_NAMES
    )
    chart_json = orjson.dumps(chart_data, option=orjson.OPT_SERIALIZE_NUMPY).decode()
    template = _get_template_environment().get_template(template_name)
    return template.render(
        compressed_plotly=Markup(compressed_plotly),
        chart_script=Markup(chart_script),
        script_hashes=Markup(f"{_compute_csp_hash(chart_script.encode())} {plotly_hash}"),
        # With "<" escaped, no string in the JSON can close its script element.
        chart_json=Markup(chart_json.replace("<", "\\u003c")),
        is_live=is_live,
        **template_context,
    )


def preload_chart_library() -> None:
    """Compress Plotly in a background thread, which uses a core that is idle while a command starts."""
    threading.Thread(target=_load_plotly).start()


@functools.cache
def _load_plotly() -> tuple[str, str]:
    """Return plotly.js as Base64 of gzip, because it is almost 5 MB, and the original's CSP hash."""
    script = (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    compressed = gzip.compress(script, compresslevel=3, mtime=0)
    return base64.b64encode(compressed).decode(), _compute_csp_hash(script)


def _compute_csp_hash(script: bytes) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'"


@functools.cache
def _get_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_truncate_plain_string,
    )
    environment.filters["number"] = format_display_number
    return environment


def _truncate_plain_string(value: object) -> object:
    """Truncate an interpolated string, unless it is ``Markup``, such as a script or a macro's output."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return truncate_middle(value, _MAX_STRING_LENGTH)
    return value
