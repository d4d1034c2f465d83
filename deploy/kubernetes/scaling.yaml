apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: scoreline-worker
spec:
  scaleTargetRef:
    name: scoreline-worker
  # Workers consume the stream and the Celery queue. With 0 replicas, those reviews would never reach the backlog.
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          # Ignore a backlog that drains in less time than a new pod takes to start.
          stabilizationWindowSeconds: 30
        scaleDown:
          stabilizationWindowSeconds: 300
  triggers:
    - type: postgresql
      metricType: AverageValue
      metadata:
        # Scale on batches, not reviews: with any model, a batch takes at most about 1 CPU second.
        query: SELECT batches::float8 FROM scoreline_backlog
        targetQueryValue: "60"
      authenticationRef:
        name: scoreline-backlog
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: scoreline-backlog
spec:
  secretTargetRef:
    - parameter: connection
      name: scoreline
      key: KEDA_DATABASE_URL
