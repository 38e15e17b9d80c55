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
      # Above the longest stop: `mqrun check --budget 35s` must pass.
      terminationGracePeriodSeconds: 35
      containers:
        - name: stock
          image: stock:1
          env:
            - {name: NAMESRV, value: "rocketmq-namesrv:9876"}
          # A roll goes on only once this pod has joined its groups.
          startupProbe:
            exec:
              command: [mqrun, ready]
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 90
          volumeMounts:
            - {name: state, mountPath: /var/lib/mqrun}
      volumes:
        # Outlives a crashed container, so that its successor can free its queue locks at once.
        - name: state
          emptyDir: {}
