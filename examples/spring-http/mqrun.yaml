# mqrun consumes, and posts each message to the service. Build it first: mvn package
brokers:
  main: {rocketmq: "${NAMESRV:-127.0.0.1:9876}"}

resources:
  # Started before the first message, and stopped, with its pool, after the last.
  app:
    command: [java, -jar, target/stock.jar]
    start_timeout: 2m
    ready: {http: "http://127.0.0.1:${PORT:-8080}/ready"}

consumers:
  stock:
    topic: ${TOPIC:-orders}
    group: ${GROUP:-inventory}
    concurrency: 16
    handler:
      http: http://127.0.0.1:${PORT:-8080}/orders
      headers: {Content-Type: application/json}
      dead_on: [400]   # Spring's answer to a body that is not an order
