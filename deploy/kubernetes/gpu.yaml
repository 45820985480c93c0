# Rendered from the Helm chart by deploy/kubernetes/render. Change the chart, not this file.
---
# Source: tierserve/templates/disruption-budget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tierserve
  labels:
    app.kubernetes.io/name: tierserve
    app.kubernetes.io/instance: "tierserve"
    app.kubernetes.io/component: server
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # a pod that cannot start must not hold up its node
  selector:
    matchLabels:
      app.kubernetes.io/name: tierserve
      app.kubernetes.io/instance: "tierserve"
      app.kubernetes.io/component: server

---
# Source: tierserve/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: tierserve
  labels:
    app.kubernetes.io/name: tierserve
    app.kubernetes.io/instance: "tierserve"
    app.kubernetes.io/component: server
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: tierserve
    app.kubernetes.io/instance: "tierserve"
    app.kubernetes.io/component: server
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}

---
# Source: tierserve/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tierserve
  labels:
    app.kubernetes.io/name: tierserve
    app.kubernetes.io/instance: "tierserve"
    app.kubernetes.io/component: server
spec:
  replicas: 2
  progressDeadlineSeconds: 1200 # start-up, and the pull of a large image
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: tierserve
      app.kubernetes.io/instance: "tierserve"
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tierserve
        app.kubernetes.io/instance: "tierserve"
        app.kubernetes.io/component: server
    spec:
      automountServiceAccountToken: false
      # A Service called tierserve would otherwise set TIERSERVE_PORT to a URL.
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tierserve
              app.kubernetes.io/instance: "tierserve"
              app.kubernetes.io/component: server
      containers:
        - name: server
          image: "tierserve:0.2.0-cuda"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits:
              cpu: 4
              memory: 16Gi
              nvidia.com/gpu: 1
            requests:
              cpu: 4
              memory: 16Gi
          args:
            - serve
            - --host=0.0.0.0
            - --port=8000
            - --device=cuda
            - --drain-timeout=45
            - "--log-format=json"
          env: []
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: cache
          emptyDir: {}
