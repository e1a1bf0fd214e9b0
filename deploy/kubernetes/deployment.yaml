# Instances of one monitor. They share its partitions, and keep their state in Kafka, so they need no volume.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: streamdrift
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: streamdrift
  template:
    metadata:
      labels:
        app.kubernetes.io/name: streamdrift
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: streamdrift
      containers:
        - name: streamdrift
          image: streamdrift:0.1.0 # built from deploy/Dockerfile, and pushed to your own registry
          args: [run, --config, /etc/streamdrift/streamdrift.toml, --log-format, json]
          ports:
            - {name: streamdrift, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /readyz, port: streamdrift}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: streamdrift}
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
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
---
apiVersion: v1
kind: Service
metadata:
  name: streamdrift
  labels:
    app.kubernetes.io/name: streamdrift
spec:
  clusterIP: None # each instance is scraped individually, ready or not
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: streamdrift
  ports:
    - {name: http, port: 9464, targetPort: streamdrift}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: streamdrift
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: streamdrift
---
# The port has no authentication, and its report shows feature values: admit only the monitoring namespace.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: streamdrift
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: streamdrift
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: 9464
