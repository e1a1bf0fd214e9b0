"""``streamdrift init``: infers a config from a sample of a file or a topic, and writes it."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamdrift.cli.options import MonitorSelection, monitor_options

if TYPE_CHECKING:
    from streamdrift.config import Config
    from streamdrift.events.roles import StreamKind
    from streamdrift.files.config_proposal import ConfigProposal
    from streamdrift.files.sources import RecordSource

_MAX_MONITOR_NAME_LENGTH = 100
_TOPIC_SAMPLE_RECORDS = 10_000
# Numbers in feature names are padded to this width for sorting, so that x2 precedes x10.
_SORT_KEY_DIGITS = 9


@click.command()
@click.argument("event_sample", metavar="SAMPLE")
@click.option("--labels", "label_sample", metavar="SAMPLE", help="A file or topic of delayed labels.")
@click.option("--bootstrap-servers", metavar="HOST:PORT", help="The Kafka broker.  [default: localhost:9092]")
@monitor_options("Settings needed to read the sample.", required=False)
@click.option(
    "--out",
    "output_path",
    default="streamdrift.toml",
    show_default=True,
    metavar="FILE",
    help="The config file to write.",
)
@click.option("--force", is_flag=True, help="Replace that file if it exists.")
@click.option("--json", "as_json", is_flag=True, help="Print what was inferred as JSON.")
def init(
    event_sample: str,
    label_sample: str | None,
    bootstrap_servers: str | None,
    selection: MonitorSelection,
    output_path: str,
    force: bool,
    as_json: bool,
) -> None:
    """Infer roles and types from a file or a topic, and write a config."""
    from streamdrift.atomic_files import replace_file
    from streamdrift.cli.terminal import print_json, print_line
    from streamdrift.errors import InputError
    from streamdrift.files.config_generator import render_config
    from streamdrift.files.config_proposal import propose_config

    if Path(output_path).exists() and not force:
        raise InputError(f"{output_path} exists; pass --force to replace it, or another path with --out")
    config = _load_base_config(selection, bootstrap_servers, event_sample)
    config, event_source = _open_sample(event_sample, "events", config)
    label_source = None
    if label_sample:
        config, label_source = _open_sample(label_sample, "labels", config)
    proposal = propose_config(event_source, label_source, config)
    try:
        replace_file(Path(output_path), render_config(proposal, config).encode())
    except OSError as error:
        raise InputError(f"cannot write {output_path}: {error.strerror}") from None

    if as_json:
        print_json(_proposal_to_dict(proposal))
        return
    _print_proposal(proposal)
    for config_path in selection.config_paths:
        print_line(f"Credentials and other settings of {config_path} were not copied.", style="yellow")
    if _is_topic_name(event_sample):
        next_arguments = ["run"]
    else:
        label_arguments = ["--labels", label_sample] if label_sample else []
        next_arguments = ["replay", event_sample, *label_arguments, "--out", "report"]
    print_line(f"Wrote {output_path}. Check it, and then:", style="bold")
    print_line(f"  streamdrift {shlex.join([*next_arguments, '--config', output_path])}")


def _load_base_config(
    selection: MonitorSelection, bootstrap_servers: str | None, event_sample: str
) -> Config:
    """Load the config and apply the broker option. The monitor's name defaults to that of the sample."""
    from streamdrift.config import parse_config

    config = selection.load_config()
    if bootstrap_servers:
        settings = {"kafka": {"bootstrap_servers": bootstrap_servers}}
        validated = parse_config(settings, source_name="--bootstrap-servers")
        config = config.with_overrides("kafka", bootstrap_servers=validated.kafka.bootstrap_servers)
    if "name" not in config.model_fields_set:
        stem = Path(event_sample).name.partition(".")[0]
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", stem).strip("-")[:_MAX_MONITOR_NAME_LENGTH]
        config = config.model_copy(update={"name": name or config.name})
    return config


def _is_topic_name(sample: str) -> bool:
    """Return whether ``sample`` is a valid topic name that is neither a path nor named like a data file."""
    from streamdrift.files.sources import has_data_suffix

    path = Path(sample)
    return bool(re.fullmatch(r"\w[\w.-]*", sample)) and not path.exists() and not has_data_suffix(path)


def _open_sample(sample: str, stream: StreamKind, config: Config) -> tuple[Config, RecordSource]:
    """Open a file or read a topic. The returned config has the stream's topic and envelope format set."""
    from streamdrift.events.record_filter import RecordFilter
    from streamdrift.files.sources import RecordSource

    if not _is_topic_name(sample):
        if stream == "labels" and not config.topics.labels:
            config = config.with_overrides("topics", labels=f"{config.name}.labels")
        record_filter = RecordFilter.from_config(config, selects_missing=stream == "labels")
        return config, RecordSource(sample, config.files, record_filter=record_filter)

    from streamdrift.cli.terminal import print_line
    from streamdrift.kafka.input_reader import read_sample

    print_line(
        f"There is no file {sample}, so reading that topic at {config.kafka.bootstrap_servers}.",
        to_stderr=True,
    )
    config = config.with_overrides("topics", **{stream: sample})
    envelope_format, records = read_sample(config, stream, sample, _TOPIC_SAMPLE_RECORDS)
    if envelope_format != "plain":
        config = config.with_overrides("format", **{stream: envelope_format})
    return config, RecordSource(records, config.files, f"the topic {sample}")


def _print_proposal(proposal: ConfigProposal) -> None:
    from streamdrift.cli.terminal import print_line, print_table

    rows = [
        (path, role.replace("_", " "), "a guess: check it" if role in proposal.ambiguous_roles else "")
        for role, path in proposal.roles.items()
    ]
    for feature in sorted(proposal.schema.features, key=lambda feature: _pad_numbers(feature.name)):
        description = f"{feature.type} of {feature.width}" if feature.width else feature.type
        if feature.name in proposal.possible_segments:
            description += "; could be a segment"
        rows.append(
            (feature.name, "segment" if feature.name in proposal.segments else "feature", description)
        )
    rows += [(name, "excluded", reason) for name, reason in proposal.schema.excluded_features.items()]
    print_table(("field", "role", "type or reason"), rows, f"From {proposal.event_count:,} events:")
    if proposal.rejected_count:
        print_line(f"{proposal.rejected_count:,} more records could not be used.", style="yellow")
    if missing_roles := [
        role for role in ("time", "id", "prediction", "label") if role not in proposal.roles
    ]:
        print_line(
            f"Not found: {', '.join(missing_roles)}. Each is optional; name it under [fields] if you have it."
        )


def _pad_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(_SORT_KEY_DIGITS), name)


def _proposal_to_dict(proposal: ConfigProposal) -> dict[str, object]:
    """Return the output of ``init --json``. Its keys are a public interface."""
    features = [
        {"name": feature.name, "type": feature.type, "width": feature.width}
        for feature in proposal.schema.features
    ]
    return {
        "events": proposal.event_count,
        "rejected": proposal.rejected_count,
        "roles": proposal.roles,
        "unsure": proposal.ambiguous_roles,
        "schema": {"features": features, "left_out": proposal.schema.excluded_features},
        "segments": proposal.segments,
        "possible_segments": proposal.possible_segments,
        "date_order": proposal.date_order,
    }
