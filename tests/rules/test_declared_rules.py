"""Declared rules, against counts and metrics that the tests compute themselves."""

import json
import re
import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import streamdrift
from streamdrift.config import parse_config
from streamdrift.config.metric_names import METRIC_NAMES
from streamdrift.config.rules import RuleSettings
from streamdrift.engine.aggregator_state import AggregatorState
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.errors import InputError
from streamdrift.events.column import Column
from streamdrift.files.config_generator import render_config
from streamdrift.files.config_proposal import propose_config
from streamdrift.files.sources import RecordSource
from streamdrift.rules.violations import find_violations
from streamdrift.serialization import codec
from streamdrift.times import DAY, HOUR, MINUTE, SECOND, parse_time
from testkit.engine_driver import run_engine
from tests.scenarios import (
    ONSET_ROW,
    START_TIME,
    decode_columns,
    detect_incidents,
    generate_stationary_stream,
    make_config,
    sample_row_indices,
)

AGE_RULE = {"feature": "age", "min": 18, "max": 120}


def generate_ages(hours, interval=10 * SECOND):
    row_count = hours * HOUR // interval
    return {
        "id": np.arange(row_count),
        "ts": START_TIME + np.arange(row_count) * interval,
        "age": np.random.default_rng(0).integers(18, 90, row_count).astype(float),
    }


def select_rule_messages(messages):
    dicts = [message if isinstance(message, dict) else message.to_dict() for message in messages]
    return [each for each in dicts if any(e["detector"] == "rule" for e in each["data"].get("evidence", ()))]


def run_rules(columns, *rules, batch_size=20_000, **settings):
    config = make_config(rules=rules, **settings)
    return select_rule_messages(run_engine(LocalRunner(config), decode_columns(columns, config), batch_size))


def list_transitions(messages):
    return [message["type"].rpartition(".")[2] for message in messages]


def restore_runner(runner, config):
    return LocalRunner(
        config,
        state=codec.deserialize(codec.serialize(runner.aggregator.state), AggregatorState, "the state"),
    )


@pytest.mark.parametrize(
    ("limits", "allowed", "violating"),
    [
        ({"min": 18, "max": 120}, [18, 120.0, "30", None, "NA", [20, 30]], [17.99, 121, "old", [20, 3]]),
        ({"max": 0.1}, [float(np.float32(0.1)), -1e300], [0.1000001, float("inf")]),
        ({"nullable": False}, [0, "a", []], [None, "", float("nan")]),
        ({"values": ["US", 7, 1.5]}, ["US", " US", 7.0, "7", "1.50", None, ["US"]], ["us", 8, ["US", "FR"]]),
        ({"values": [True], "nullable": False}, [True, "True"], [False, None]),
    ],
)
def test_each_value_is_classified(limits, allowed, violating):
    is_violation = find_violations(
        RuleSettings(feature="x", **limits), Column.from_values(allowed + violating)
    )
    assert is_violation.tolist() == [False] * len(allowed) + [True] * len(violating)


def test_first_event_opens_an_incident_during_the_warm_up():
    columns = generate_ages(hours=3)
    columns["age"][0] = 12
    config = make_config(rules=[AGE_RULE | {"severity": "critical"}])
    runner = LocalRunner(config)
    _, output = runner.process_batch("events/0", decode_columns(columns, config), is_sorted=True)
    assert runner.aggregator.get_status().phase == "warming_up"
    opened, resolved = select_rule_messages(output.messages)
    assert parse_time(opened["time"]) == START_TIME + MINUTE
    assert opened["data"]["severity"] == "critical"
    assert "(from 18 to 120) in 1 of 6 events" in opened["data"]["summary"]
    assert opened["data"]["summary"].endswith("such as 12")
    assert opened["data"]["examples"] == [{"id": "0"}]
    assert parse_time(resolved["time"]) == START_TIME + MINUTE + HOUR


def test_counts_are_exact_under_any_batching_partitioning_and_restart():
    columns = generate_ages(hours=8)
    rows = sample_row_indices(columns, 0.1, 360, 1440)
    columns["age"][rows] = -rows
    expected = run_rules(columns, AGE_RULE)
    event_count = (rows[-1] // 6 - rows[0] // 6 + 1) * 6
    assert list_transitions(expected)[-1] == "resolved"
    assert f"in {len(rows)} of {event_count:,} events" in expected[-1]["data"]["summary"]
    assert run_rules(columns, AGE_RULE, batch_size=97) == expected

    config = make_config(rules=[AGE_RULE])
    events = decode_columns(columns, config)
    rng = np.random.default_rng(1)
    partitions = rng.integers(0, 3, len(events))
    queues = {f"events/{i}": np.array_split(np.flatnonzero(partitions == i), 5 + i) for i in range(3)}
    runner = LocalRunner(config)
    runner.register_sources(queues)
    messages = []
    for source in rng.permutation([source for source, batches in queues.items() for _ in batches]).tolist():
        messages += runner.process_batch(source, events.take(queues[source].pop(0)), is_sorted=True)[
            1
        ].messages
        runner = restore_runner(runner, config)
    assert select_rule_messages(messages + runner.finish().messages) == expected


def test_delayed_event_is_counted():
    columns = generate_ages(hours=3)
    columns["ts"][700] -= 30 * MINUTE
    columns["age"][700] = 5
    config = make_config(rules=[AGE_RULE])
    result, output = LocalRunner(config).process_batch("events/0", decode_columns(columns, config))
    assert result.delayed_rows.tolist() == [700]
    assert select_rule_messages(output.messages)[0]["data"]["examples"] == [{"id": "700"}]


@pytest.mark.parametrize(("share", "incident_count"), [(0.03, 0), (0.08, 1)])
def test_max_share_tolerates_fewer_violations(share, incident_count):
    columns = generate_ages(hours=48)
    columns["age"][sample_row_indices(columns, share, 0)] = 0
    transitions = list_transitions(run_rules(columns, AGE_RULE | {"max_share": 0.05}))
    assert (transitions.count("opened"), transitions.count("resolved")) == (incident_count, 0)


def test_rare_violations_do_not_flap():
    columns = generate_ages(hours=7 * 24, interval=MINUTE)
    rows = sample_row_indices(columns, 0.003, 0)
    columns["age"][rows] = 0
    assert len(rows) > 20
    assert list_transitions(run_rules(columns, AGE_RULE)).count("opened") <= 2


def test_config_change_updates_resolves_and_starts_rules():
    columns = generate_ages(hours=4)
    columns["age"][:] = 17
    events = decode_columns(columns)
    runner = LocalRunner(make_config())
    results = []
    for hour, rule in enumerate(
        [None, AGE_RULE, AGE_RULE | {"severity": "critical"}, AGE_RULE | {"min": 16}]
    ):
        runner = restore_runner(runner, make_config(rules=[rule] if rule else []))
        _, output = runner.process_batch(
            "events/0", events.slice(hour * 360, hour * 360 + 60), is_sorted=True
        )
        messages = select_rule_messages(output.messages)
        results.append([(list_transitions([each])[0], each["data"]["severity"]) for each in messages][:1])
    assert results == [[], [("opened", "warning")], [("updated", "critical")], [("resolved", "critical")]]


def test_personal_and_sensitive_values_reach_neither_messages_nor_rule_state():
    columns = generate_ages(hours=1)
    columns["age"][:] = 131.25
    columns["contact"] = np.full(360, "ada@example.com", object)
    rules = [AGE_RULE, {"feature": "contact", "values": ["bob@example.com"]}]
    config = make_config(rules=rules, fields={"sensitive": ["age"]})
    runner = LocalRunner(config)
    _, output = runner.process_batch("events/0", decode_columns(columns, config), is_sorted=True)
    messages = select_rule_messages(output.messages)
    assert list_transitions(messages) == ["opened", "opened"]
    assert not re.search(r"example\.com|131\.25", json.dumps(messages) + repr(runner.aggregator.state.rules))


def test_unknown_feature_opens_an_incident_until_it_occurs():
    columns = generate_ages(hours=2)
    config = make_config(rules=[{"feature": "Height", "min": 0}])
    runner = LocalRunner(config)
    _, output = runner.process_batch(
        "events/0", decode_columns(columns, config).slice(0, 360), is_sorted=True
    )
    (opened,) = select_rule_messages(output.messages)
    assert "the rule on Height cannot be evaluated" in opened["data"]["summary"]
    events = decode_columns(columns | {"height": columns["age"]}, config).slice(360, 720)
    _, output = runner.process_batch("events/0", events, is_sorted=True)
    assert list_transitions(select_rule_messages(output.messages)) == ["resolved"]


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"rules": [{"metric": "aucc", "min": 0.7}]}, 'unknown metric "aucc"; did you mean "auc"'),
        ({"rules": [{"feature": "age"}]}, 'needs "min", "max"'),
        ({"rules": [{"feature": "age", "min": 2, "max": 1}]}, '"min" above "max"'),
        ({"rules": [{"feature": "age", "minimum": 2}]}, 'did you mean "rules.min"'),
        ({"rules": [AGE_RULE], "fields": {"ignore": ["age"]}}, "fields.ignore covers"),
        ({"rules": [{"metric": "auc", "min": 0.7}], "labels": {"metrics": False}}, "labels.metrics"),
    ],
)
def test_rule_that_cannot_work_is_a_config_error(settings, error):
    with pytest.raises(InputError, match=error):
        parse_config(settings)


@pytest.mark.slow
def test_value_inside_a_declared_range_is_no_out_of_range_fault():
    columns = generate_stationary_stream(days=12)
    rows = sample_row_indices(columns, 0.03)
    columns["debt"][rows] = np.random.default_rng(2).uniform(80, 100, len(rows))

    def count_range_faults(*rules):
        return sum(
            "range" in each["summary"] and each["kind"] != "covariate"
            for each in detect_incidents(columns, rules=rules)
        )

    assert count_range_faults() == 1
    assert count_range_faults({"feature": "debt", "min": -10, "max": 100}) == 0


@pytest.mark.slow
def test_metric_rules_fire_on_the_true_value_and_replay_equals_monitor(tmp_path):
    columns = generate_stationary_stream(days=22)
    rng = np.random.default_rng(3)
    scores = columns["prediction"] = rng.random(len(columns["ts"]))
    is_broken = (columns["ts"] >= START_TIME + 10 * DAY) & (columns["ts"] < START_TIME + 13 * DAY)
    labels = (rng.random(len(scores)) < np.where(is_broken, 0.5, scores)).astype(int)
    columns["income"][ONSET_ROW:] *= 2
    settings = {
        "reference": {"warmup": "5d"},
        "rules": [
            {"metric": "auc", "min": 0.7},
            {"metric": "psi", "max": 0.5},
            {"metric": "rmse", "max": 1},
        ],
    }
    times = pa.array(columns["ts"], pa.timestamp("us", "UTC"))
    table = pa.table(columns | {"ts": times, "label": labels})
    pq.write_table(table, tmp_path / "events.parquet")
    result = streamdrift.replay_events(tmp_path / "events.parquet", config=parse_config(settings))
    messages = select_rule_messages(result.messages)
    assert set(result.metrics["metric"].to_pylist()) <= set(METRIC_NAMES)

    auc_messages = [each for each in messages if each["data"]["kind"] == "performance"]
    assert [each for each in list_transitions(auc_messages) if each != "updated"] == ["opened", "resolved"]
    incident = auc_messages[0]["data"]
    in_period = (columns["ts"] >= parse_time(incident["onset"])) & (
        columns["ts"] < parse_time(incident["opened"])
    )
    true_auc = roc_auc_score(labels[in_period], scores[in_period])
    assert incident["evidence"][0]["statistic"] == pytest.approx(true_auc, abs=1e-3)
    opened = {each["data"]["kind"]: each["data"] for each in messages if each["data"]["revision"] == 0}
    assert opened["covariate"]["features"] == ["income"]
    assert "the rule on rmse cannot be evaluated" in opened["schema"]["summary"]

    monitor = streamdrift.Monitor(config=parse_config(settings | {"labels": {"separate": False}}))
    live_messages = [
        each for start in range(0, len(table), 1700) for each in monitor.update(table[start : start + 1700])
    ]
    live_messages = select_rule_messages(live_messages + monitor.finish())
    assert sorted(live_messages, key=lambda each: each["id"]) == sorted(messages, key=lambda each: each["id"])


def test_init_proposes_commented_rules_that_the_sample_satisfies(tmp_path):
    columns = generate_stationary_stream(days=1)
    columns["contact"] = np.array(["ada@example.com", "bob@example.com"] * 750, object)
    pq.write_table(pa.table(columns), tmp_path / "events.parquet")
    config = make_config()
    text = render_config(
        propose_config(RecordSource(tmp_path / "events.parquet", config.files), None, config), config
    )
    assert "rules" not in tomllib.loads(text)
    assert "example.com" not in text
    rules = tomllib.loads(re.sub(r"(?m)^# ?", "", text[text.index("# [[rules]]") :]))["rules"]
    assert {"feature": "region", "values": ["east", "north", "south", "west"], "nullable": False} in rules
    assert sum("max" in rule for rule in rules) == 3
    assert run_rules(columns, *rules) == []


@pytest.mark.slow
def test_replay_tests_a_metric_as_delayed_labels_arrive_and_writes_each_row_once(tmp_path):
    columns = generate_stationary_stream(days=20)
    rng = np.random.default_rng(4)
    scores = columns["prediction"] = rng.random(len(columns["ts"]))
    labels = (rng.random(len(scores)) < np.where(columns["id"] >= ONSET_ROW, 0.5, scores)).astype(int)
    columns["months"][ONSET_ROW] = -1
    time_type = pa.timestamp("us", "UTC")
    label_times = pa.array(columns["ts"] + 2 * DAY, time_type)
    # A period that lacks some labels stays open until labels.horizon, long after the rule must have fired.
    is_labeled = rng.random(len(scores)) < 0.8
    result = streamdrift.replay_events(
        pa.table(columns | {"ts": pa.array(columns["ts"], time_type)}),
        labels=pa.table({"id": columns["id"], "ts": label_times, "label": labels}).filter(is_labeled),
        config=make_config(rules=[{"metric": "auc", "min": 0.7}, {"feature": "months", "min": 0}]),
        out=tmp_path,
    )
    incidents = [each["data"] for each in select_rule_messages(result.messages)]
    opened_time = next(parse_time(each["opened"]) for each in incidents if each["kind"] == "performance")
    assert START_TIME + 12 * DAY < opened_time <= START_TIME + 15 * DAY
    period_starts = [row["start"] for row in result.metrics.to_pylist() if row["metric"] == "auc"]
    assert len(period_starts) == len(set(period_starts)) > 0
    assert "months violates its rule" in (tmp_path / "report.html").read_text()
