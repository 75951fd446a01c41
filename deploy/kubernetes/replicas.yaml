apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensord-replica
spec:
  replicas: 3
  # Time for the proxy to find a new replica before an old one stops.
  minReadySeconds: 15
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: tensord-replica}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensord-replica}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7471"}
    spec:
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      # Else the Service below would set TENSORD_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: tensord-replica}
      containers:
        - name: tensord
          image: tensord
          env:
            - name: TENSORD_STORE
              valueFrom:
                secretKeyRef: {name: tensord-store, key: url}
            - {name: TENSORD_TOKEN_FILE, value: /run/secrets/tensord/tokens}
            - {name: TENSORD_LOG_FORMAT, value: json}
            - {name: TENSORD_MAX_TENANT_MEMORY, value: 2GiB}
            - {name: TENSORD_MAX_TENANT_SESSIONS, value: "20000"}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: http, containerPort: 7471}
          # Models load before it is ready. /healthz answers meanwhile.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # Patient, since a restart loses scratch sessions.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          # The memory budget and the thread pools follow the limits.
          resources:
            requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 2Gi}
            limits: {cpu: "2", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            # No subPath, which would miss changes to the secret.
            - {name: tokens, mountPath: /run/secrets/tensord, readOnly: true}
      volumes:
        # Only compiled programs and downloaded models.
        - {name: data, emptyDir: {}}
        - name: tokens
          secret: {secretName: tensord-tokens, defaultMode: 0440}
---
# Headless, so that its name has an address for each replica.
apiVersion: v1
kind: Service
metadata:
  name: tensord-replicas
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: tensord-replica}
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tensord-replica
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tensord-replica}
---
# Replicas speak plain text, so only the proxy may call them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tensord-replica
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tensord-replica}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: tensord-proxy}
      ports: [{port: 7470}, {port: 7471}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 7471}]
