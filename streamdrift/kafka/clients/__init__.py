"""The Kafka client protocol, and its adapters for kafka-python and confluent-kafka."""
