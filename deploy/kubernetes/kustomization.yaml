# See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: scoreline

resources:
  - worker.yaml
  - serve.yaml
  - scaling.yaml  # needs KEDA

# components:
#   - gpu

images:
  - name: scoreline
    newName: registry.example.com/scoreline
    newTag: 0.1.0
  - name: scoreline-gpu
    newName: registry.example.com/scoreline-gpu
    newTag: 0.1.0

# The generated ConfigMap's name includes a hash of the literals, so changing one restarts the pods.
configMapGenerator:
  - name: scoreline
    literals:
      - SCORELINE_LOG_FORMAT=json
      - SCORELINE_MODEL_MEMORY=1GB
      - SCORELINE_CACHE_DIR=/cache/scoreline
      # numba ignores a read-only cache directory, such as the image's, so each pod compiles the tokenizer once.
      - NUMBA_CACHE_DIR=/cache/numba

patches:
  - path: pods.yaml
    target:
      kind: Deployment
