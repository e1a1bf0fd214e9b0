# A demonstration: `docker compose up` plays nine weeks of loan applications in about ten minutes.
# Report: http://localhost:9464   Grafana: http://localhost:3000   Prometheus: http://localhost:9090
name: streamdrift

x-streamdrift: &streamdrift
  build:
    context: .
    dockerfile: deploy/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - ./deploy/compose/streamdrift.toml:/etc/streamdrift/streamdrift.toml:ro
  environment:
    KAFKA_ADDRESS: kafka:19092
    HTTP_ADDRESS: 0.0.0.0:9464
  depends_on:
    kafka:
      condition: service_healthy

services:
  kafka:
    image: apache/kafka:4.4.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 10s
      timeout: 20s
      retries: 12

  producer:
    <<: *streamdrift
    entrypoint: [sh, -ec]
    command:
      - |
        streamdrift demo --out demo > /dev/null
        exec streamdrift produce demo/input/events.csv --labels demo/input/labels.csv \
          --config /etc/streamdrift/streamdrift.toml --rate "$$RATE"
    environment:
      KAFKA_ADDRESS: kafka:19092
      HTTP_ADDRESS: "off"
      RATE: ${RATE:-250}
    init: true

  streamdrift:
    <<: *streamdrift
    command: [run, --config, /etc/streamdrift/streamdrift.toml, --log-format, json]
    ports: ["127.0.0.1:9464:9464"]
    restart: on-failure # it exits until the producer has created the input topics
    stop_grace_period: 30s

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/streamdrift.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/streamdrift.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/streamdrift.json:ro
    depends_on: [prometheus]
