# `kubectl apply -k deploy`. It needs a PostgreSQL database, and the secrets that
# docs/operations.md lists.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensord
resources:
  - kubernetes/namespace.yaml
  - kubernetes/replicas.yaml
  - kubernetes/proxy.yaml
configMapGenerator:
  - name: tensord-proxy
    files: [haproxy.cfg]
images:
  # Where you have pushed the image.
  - {name: tensord, newName: registry.example/tensord, newTag: 0.1.0}
