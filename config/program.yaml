# A program with listeners of its own. It is drained on every hold, and before anything stops.
resources:
  db:
    ready: {tcp: "127.0.0.1:3306"}           # `ready` alone: something that mqrun only watches
  app:
    command: java -jar inventory.jar
    ready: {http: "http://127.0.0.1:8080/health"}
    drain:
      exec: ./mq-off.sh                      # or signal:, http:, wait:
      until: {exec: ./idle.sh}               # probed until it passes, within `grace`
    resume: {exec: ./mq-on.sh}
    stop: {signal: SIGTERM, timeout: 30s}
