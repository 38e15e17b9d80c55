# The program's image and command are unchanged, and mqrun runs beside it. It needs Kubernetes 1.29 or later.
apiVersion: v1
kind: ConfigMap
metadata:
  name: stock-mqrun
data:
  mqrun.yaml: |
    brokers:
      main:
        rocketmq: ${NAMESRV}
        gateway: 127.0.0.1:9877
    resources:
      # With no `command`, mqrun does not start the program.
      app: {gateway: main}
---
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
      # The gateway serves only mqrun's own user, root, and clients that sign with the broker's key. So all have one user.
      initContainers:
        - name: install
          image: mqrun:0.2.0
          args: [install, /opt/mqrun]
          securityContext: {runAsUser: 10001, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: mqrun, mountPath: /opt/mqrun}
        # It starts before the program and stops after it, so the program's last sends still pass.
        - name: mqrun
          image: mqrun:0.2.0
          restartPolicy: Always
          args: [run]
          env:
            - {name: NAMESRV, value: "rocketmq-namesrv:9876"}
            - {name: MQRUN_CONFIG, value: /etc/mqrun/mqrun.yaml}
            - {name: MQRUN_STATE_DIR, value: /opt/mqrun/state}
          # This passes once it takes commands.
          startupProbe:
            exec:
              command: [/mqrun, reload]
            periodSeconds: 1
            failureThreshold: 30
          securityContext: {runAsUser: 10001, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: config, mountPath: /etc/mqrun}
            - {name: mqrun, mountPath: /opt/mqrun}
      containers:
        - name: stock
          image: stock-plain:1
          env:
            - {name: ROCKETMQ_NAMESERVER, value: "127.0.0.1:9877"}
            - {name: MQRUN_STATE_DIR, value: /opt/mqrun/state}
          # A roll goes on only once this pod has joined its groups. Keep the program's own readinessProbe for HTTP.
          startupProbe:
            exec:
              command: [/opt/mqrun/mqrun, ready]
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 90
          lifecycle:
            # The program gets SIGTERM once it has been drained.
            preStop:
              exec:
                command: [/opt/mqrun/mqrun, pause, --reason, the program is stopping]
            # For when this container alone is restarted.
            postStart:
              exec:
                command: [/opt/mqrun/mqrun, resume]
          securityContext: {runAsUser: 10001, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: mqrun, mountPath: /opt/mqrun}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: stock-mqrun}}
        - {name: mqrun, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
