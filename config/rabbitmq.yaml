# A RabbitMQ consumer with dedup, an outbox, alerts and metrics. docs/reference.md lists every key.
brokers:
  events:
    rabbitmq: "amqp://app:${AMQP_PASSWORD:-secret}@127.0.0.1/%2f"
    declare: {queues: {orders: quorum}}      # leave it out if the queue is there
    outbox: shop                             # where sends wait while this broker is down
  shop: {sql: "postgres://app@127.0.0.1/shop"}

consumers:
  stock:
    broker: events
    queue: orders
    concurrency: 16
    dedup: {store: shop, key: "body:/reqId"} # a request that is done does not run again
    serial_by: "body:/userId"                # one user's orders never run at once
    handler: {http: "http://127.0.0.1:8080/orders"}

alerts:
  - webhook: ${ALERT_URL:-http://127.0.0.1:9000/alerts}
metrics: {listen: "127.0.0.1:9464"}
