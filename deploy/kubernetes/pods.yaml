# Pod settings shared by the worker and server Deployments.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: placeholder  # ignored: the target in kustomization.yaml selects every Deployment
spec:
  template:
    spec:
      automountServiceAccountToken: false
      # Otherwise the Service "scoreline" would set SCORELINE_PORT to a URL.
      enableServiceLinks: false
      # The pause container becomes PID 1, and reaps the orphans of a crashed scoring process.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: scoreline
          envFrom:
            - configMapRef:
                name: scoreline
          env:
            - name: SCORELINE_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: scoreline, key: SCORELINE_DATABASE_URL}
            - name: SCORELINE_BROKER_URL
              valueFrom:
                secretKeyRef: {name: scoreline, key: SCORELINE_BROKER_URL}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          # /healthz succeeds during a PostgreSQL or Redis outage, which restarting the pod would not fix.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
