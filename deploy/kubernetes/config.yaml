# The monitor's settings, for either sidecar.yaml or deployment.yaml. The password comes from:
#   kubectl create secret generic streamdrift --from-file=kafka-password
apiVersion: v1
kind: ConfigMap
metadata:
  name: streamdrift
data:
  streamdrift.toml: |
    name = "loans"

    [kafka]
    bootstrap_servers = "kafka:9093"

    [kafka.sasl]
    mechanism = "SCRAM-SHA-512"
    username = "streamdrift"
    password_file = "kafka-password"

    [topics]
    events = "loans.events"
    labels = "loans.labels"

    [http]
    # The kubelet and Prometheus connect to the pod's address, not to loopback.
    listen = "0.0.0.0:9464"
