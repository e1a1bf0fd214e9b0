# One instance per model server replica. The instances share the partitions, whichever replica wrote them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: loans-model
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: loans-model
  template:
    metadata:
      labels:
        app.kubernetes.io/name: loans-model
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      containers:
        - name: model
          image: loans-model:1.0.0 # your model server, unchanged
          ports:
            - {name: http, containerPort: 8080}
        - name: streamdrift
          image: streamdrift:0.1.0 # built from deploy/Dockerfile, and pushed to your own registry
          # A pod is ready only while all its containers run and pass their probes, and a Kafka outage must not
          # take the model out of service. So there are no probes, and a shell restarts streamdrift, which
          # exits by itself when it is stuck.
          command: [sh, -c]
          args:
            - |
              trap 'kill $! 2> /dev/null; wait; exit 0' TERM
              while true; do
                streamdrift run --config /etc/streamdrift/streamdrift.toml --log-format json &
                wait $!
                sleep 10 &
                wait $!
              done
          ports:
            - {name: streamdrift, containerPort: 9464}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi} # any instance may become the leader, which holds the label join
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: streamdrift-config, mountPath: /etc/streamdrift, readOnly: true}
            - {name: streamdrift-tmp, mountPath: /tmp}
      volumes:
        - name: streamdrift-config
          projected:
            sources:
              - configMap: {name: streamdrift}
              - secret: {name: streamdrift}
        - name: streamdrift-tmp
          emptyDir: {sizeLimit: 1Gi}
