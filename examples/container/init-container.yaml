# The program's image is unchanged. An init container copies mqrun into the pod, and `command` puts it in front.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stock
spec:
  replicas: 2
  selector:
    matchLabels: {app: stock}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: stock}
    spec:
      # Above the longest stop that `mqrun check` prints.
      terminationGracePeriodSeconds: 120
      initContainers:
        - name: install
          image: mqrun:0.2.0
          args: [install, /opt/mqrun]
          securityContext: {runAsUser: 10001, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: mqrun, mountPath: /opt/mqrun}
      containers:
        - name: stock
          image: stock-plain:1
          command: [/opt/mqrun/mqrun, run, --, java, -jar, /app/stock.jar]
          env:
            - {name: ROCKETMQ_NAMESERVER, value: "rocketmq-namesrv:9876"}
          # A roll goes on only once this pod has joined its groups. Keep the program's own readinessProbe for HTTP.
          startupProbe:
            exec:
              command: [/opt/mqrun/mqrun, ready]
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 90
          securityContext: {runAsUser: 10001, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: mqrun, mountPath: /opt/mqrun}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: mqrun, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
