# mqrun is in the program's image, as the Dockerfile here builds it.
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
      containers:
        - name: stock
          image: stock:1
          env:
            - {name: ROCKETMQ_NAMESERVER, value: "rocketmq-namesrv:9876"}
          # A roll goes on only once this pod has joined its groups. Keep the program's own readinessProbe for HTTP.
          startupProbe:
            exec:
              command: [mqrun, ready]
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 90
          securityContext: {runAsUser: 10001, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
