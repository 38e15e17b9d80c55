# The service consumes by itself, and mqrun drains it before anything closes. That gives an ordered
# stop, but not the promise that a deploy repeats nothing. Build it first: mvn package
resources:
  app:
    command: [java, -jar, target/stock.jar]
    start_timeout: 2m
    ready: {http: "http://127.0.0.1:${PORT:-8080}/mq/ready"}
    drain: {http: "http://127.0.0.1:${PORT:-8080}/mq/drain"}
    resume: {http: "http://127.0.0.1:${PORT:-8080}/mq/resume"}
