# The settings of once.rs. The store must be the database that the handler writes to.
brokers:
  main: {rocketmq: "${NAMESRV:-127.0.0.1:9876}"}
  shop: {sql: "${DATABASE_URL}"}
consumers:
  stock:
    broker: main
    topic: ${TOPIC:-orders}
    group: ${GROUP:-inventory}
    concurrency: 8
    retry: {backoff: 1s}
    dedup: {store: shop, key: "body:/order"}
