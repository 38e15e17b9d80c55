# The jar of examples/spring-listener in an image of its own, with mqrun beside it in the pod.
apiVersion: v1
kind: ConfigMap
metadata:
  name: stock-mqrun
data:
  mqrun.yaml: |
    brokers:
      main:
        rocketmq: ${NAMESRV}
        gateway: 127.0.0.1:${GATEWAY_PORT:-9877}
    resources:
      # With no `command`, mqrun does not start the program. The file `drained` tells it when it may stop.
      app:
        start: rm -f ${SHARED:-/shared}/drained
        gateway: main
        stop:
          command: touch ${SHARED:-/shared}/drained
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
      # Above the longest stop: `mqrun check --budget 60s` must pass.
      terminationGracePeriodSeconds: 60
      # The gateway serves only mqrun's own user, root, and clients that sign with the broker's key.
      securityContext: {runAsUser: 10001}
      containers:
        - name: mqrun
          image: stock:1
          env:
            - {name: NAMESRV, value: "rocketmq-namesrv:9876"}
            - {name: MQRUN_CONFIG, value: /etc/mqrun/mqrun.yaml}
          # A roll goes on only once this pod has joined its groups.
          startupProbe:
            exec:
              command: [mqrun, ready]
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 90
          volumeMounts:
            - {name: config, mountPath: /etc/mqrun}
            - {name: shared, mountPath: /shared}
            - {name: state, mountPath: /var/lib/mqrun}
        - name: app
          image: stock-spring:1
          env:
            - {name: ROCKETMQ_NAMESERVER, value: "127.0.0.1:9877"}
          lifecycle:
            # Both containers are told to stop at once, so this one waits until mqrun has drained it.
            preStop:
              exec:
                command: [sh, -c, "until [ -e ${SHARED:-/shared}/drained ]; do sleep 0.1; done"]
          volumeMounts:
            - {name: shared, mountPath: /shared}
      volumes:
        - name: config
          configMap: {name: stock-mqrun}
        - name: shared
          emptyDir: {}
        - name: state
          emptyDir: {}
