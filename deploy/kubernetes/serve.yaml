apiVersion: apps/v1
kind: Deployment
metadata:
  name: scoreline-serve
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: scoreline
      app.kubernetes.io/component: serve
  template:
    metadata:
      labels: *labels
    spec:
      # Covers the 5 s preStop hook, plus up to 10 s for in-flight requests.
      terminationGracePeriodSeconds: 25
      containers:
        - name: scoreline
          image: scoreline
          args: [serve, --host, 0.0.0.0, --port, "8000"]
          env:
            - name: SCORELINE_API_TOKEN
              valueFrom:
                secretKeyRef: {name: scoreline, key: SCORELINE_API_TOKEN}
          ports:
            - {name: http, containerPort: 8000}
          lifecycle:
            # Requests keep arriving until the pod's removal from the Service has propagated to every node.
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: 500m, memory: 512Mi, ephemeral-storage: 2Gi}
            limits: {cpu: "2", memory: 3Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: scoreline
spec:
  selector:
    app.kubernetes.io/name: scoreline
    app.kubernetes.io/component: serve
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: scoreline-serve
spec:
  maxUnavailable: 1
  # No pod is ready during a database outage, which must not block a node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: scoreline
      app.kubernetes.io/component: serve
