apiVersion: apps/v1
kind: Deployment
metadata:
  name: scoreline-worker
spec:
  # replicas is omitted, because each `kubectl apply` would overwrite the autoscaler's value.
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: scoreline
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9100"
    spec:
      # A worker commits or releases its batches within 10 s of SIGTERM.
      terminationGracePeriodSeconds: 20
      containers:
        - name: scoreline
          image: scoreline
          args: [worker, --metrics-host, 0.0.0.0, --metrics-port, "9100"]
          ports:
            - {name: http, containerPort: 9100}
          resources:
            requests: {cpu: "2", memory: 1Gi, ephemeral-storage: 2Gi}
            # The worker starts one process per CPU of this limit, or per CPU of the node if there is no limit.
            limits: {cpu: "2", memory: 4Gi}
