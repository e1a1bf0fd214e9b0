"""Renders a ``ConfigProposal`` as the commented TOML file that ``streamdrift init`` writes."""

from typing import Any

import tomlkit
from tomlkit.items import Table

from streamdrift.config import Config
from streamdrift.config.fields import FieldSettings
from streamdrift.files.config_proposal import ConfigProposal

_COMMENT_COLUMN = 40
_MAX_LISTED_SEGMENTS = 8
_ROLE_DESCRIPTIONS = {
    "id": "joins a label to its event",
    "time": "when the event happened",
    "prediction": "a probability, a class, a map of class probabilities or a number",
    "label": "the ground truth, in the event or in a later record with the same id",
    "model_version": "each version gets its own baselines",
    "weight": 'a sample weight; write "" if this field is a feature',
}
# The settings that reading the sample may have required. They are copied unless they have their default.
_COPIED_KEYS = {"files": {"delimiter", "decimal", "encoding"}, "format": {"events", "labels"}}


def render_config(proposal: ConfigProposal, config: Config) -> str:
    """Return the TOML text. ``config`` supplies the name, broker, topics and file format settings."""
    document = tomlkit.document()
    document.add(
        tomlkit.comment(
            "Everything has a default. `replay` needs only [fields]; `run` also [kafka] and [topics]."
        )
    )
    document["name"] = config.name
    document["kafka"] = _build_kafka_table(config)
    document["topics"] = _build_topics_table(config)
    document["reference"] = _build_reference_table()
    document["fields"] = _build_fields_table(proposal, config.fields)
    for section, keys in _COPIED_KEYS.items():
        if non_default_settings := getattr(config, section).model_dump(include=keys, exclude_defaults=True):
            document[section] = non_default_settings
    document["alerts"] = _build_alerts_table()
    return tomlkit.dumps(document) + _render_rules(proposal)


def _render_rules(proposal: ConfigProposal) -> str:
    """Return the proposed rules, commented out."""
    if not proposal.rules:
        return ""
    lines = tomlkit.dumps({"rules": list(proposal.rules)}).rstrip().split("\n")
    heading = (
        "\n# The sample satisfies these rules. Enable those that must always hold, with the true limits.\n"
    )
    return heading + "".join(f"# {line}\n" if line else "\n" for line in lines)


def _build_kafka_table(config: Config) -> Table:
    table = tomlkit.table()
    _add_setting(table, "bootstrap_servers", config.kafka.bootstrap_servers)
    _add_setting(table, "start", "latest", 'on the first start only; or "earliest", or a time', enabled=False)
    return table


def _build_topics_table(config: Config) -> Table:
    topics = config.topics
    labels_topic = topics.labels or f"{config.name}.labels"
    table = tomlkit.table()
    _add_setting(table, "events", topics.events or f"{config.name}.events")
    _add_setting(table, "labels", labels_topic, "if labels arrive later", enabled=bool(topics.labels))
    _add_setting(table, "alerts", topics.alerts or f"{config.name}.alerts")
    _add_setting(table, "retrain", topics.retrain or f"{config.name}.retrain")
    if topics.filter:
        filter_table = tomlkit.inline_table()
        for path, values in topics.filter.items():
            filter_table[path] = values[0] if len(values) == 1 else list(values)
        table.add("filter", filter_table)
    return table


def _build_reference_table() -> Table:
    table = tomlkit.table()
    table.add(
        tomlkit.comment(
            "With neither key, `run` learns from its first 7 days, and `replay` from the first fifth."
        )
    )
    _add_setting(
        table, "path", "reference.parquet", "events from a period when the model worked well", enabled=False
    )
    _add_setting(table, "warmup", "14d", "or learn from the start of the stream", enabled=False)
    return table


def _build_fields_table(proposal: ConfigProposal, fields: FieldSettings) -> Table:
    table = tomlkit.table()
    for role, description in _ROLE_DESCRIPTIONS.items():
        path = proposal.roles.get(role, FieldSettings.model_fields[role].default)
        comment = f"a guess, so check it: {description}" if role in proposal.ambiguous_roles else description
        _add_setting(table, role, path, comment, enabled=role in proposal.roles)
    for key, path in proposal.roles.items():
        if key not in _ROLE_DESCRIPTIONS:
            _add_setting(table, key, path)
    if proposal.date_order:
        _add_setting(table, "date_order", proposal.date_order, "for dates such as 01/02/2025")
    segments_comment = "features that also split the traffic"
    if alternatives := list(proposal.possible_segments[:_MAX_LISTED_SEGMENTS]):
        segments_comment += f"; also possible: {tomlkit.item(alternatives).as_string()}"
    _add_setting(table, "segments", proposal.segments, segments_comment)
    _add_setting(table, "ignore", fields.ignore, "fields not to monitor")
    _add_setting(table, "sensitive", fields.sensitive, "fields to monitor without quoting their values")
    table["types"] = _build_types_table(proposal, fields)
    return table


def _build_types_table(proposal: ConfigProposal, fields: FieldSettings) -> Table:
    table = tomlkit.table()
    table.add(
        tomlkit.comment(
            'Inferred from the reference. To override one: "numeric", "categorical", "vector" or "list".'
        )
    )
    for feature in proposal.schema.features:
        _add_setting(table, feature.name, feature.type, enabled=feature.name in fields.types)
    for name, reason in proposal.schema.excluded_features.items():
        table.add(tomlkit.comment(f"{tomlkit.item(name).as_string()} is excluded: {reason}"))
    return table


def _build_alerts_table() -> Table:
    table = tomlkit.table()
    _add_setting(table, "false_alarm_every", "30d", "one budget for the whole monitor, at any feature count")
    return table


def _add_setting(table: Table, key: str, value: Any, comment: str = "", *, enabled: bool = True) -> None:
    """Append ``key = value`` with an aligned ``comment``. Unless ``enabled``, the line is commented out."""
    item = tomlkit.item(value)
    if comment:
        line_length = len(tomlkit.dumps({key: value}).rstrip()) + (0 if enabled else len("# "))
        item.comment(comment)
        item.trivia.comment_ws = " " * max(_COMMENT_COLUMN - line_length, 1)
    if enabled:
        table.add(key, item)
    else:
        table.add(tomlkit.comment(tomlkit.document().add(key, item).as_string().rstrip()))
