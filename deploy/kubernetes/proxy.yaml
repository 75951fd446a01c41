apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensord-proxy
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: tensord-proxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensord-proxy}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7471"}
    spec:
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        fsGroup: 99
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: tensord-proxy}
      containers:
        - name: haproxy
          image: haproxy:3.0
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - {name: TENSORD_REPLICAS, value: tensord-replicas.$(NAMESPACE).svc.cluster.local}
            - {name: TENSORD_PROXY_CERT, value: /run/secrets/tls/tensord.pem}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: http, containerPort: 7471}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
            - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
      volumes:
        - name: config
          configMap: {name: tensord-proxy}
        - name: tls
          secret:
            secretName: tensord-tls
            defaultMode: 0440
            # HAProxy looks for a key under its certificate's name.
            items:
              - {key: tls.crt, path: tensord.pem}
              - {key: tls.key, path: tensord.pem.key}
---
apiVersion: v1
kind: Service
metadata:
  name: tensord
spec:
  selector: {app.kubernetes.io/name: tensord-proxy}
  # Each proxy remembers where its own clients' scratch sessions are.
  sessionAffinity: ClientIP
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tensord-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tensord-proxy}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tensord-proxy
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tensord-proxy}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7470}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 7471}]
