apiVersion: v1
kind: Namespace
metadata:
  name: tensord
  labels:
    pod-security.kubernetes.io/enforce: restricted
