# A RocketMQ consumer with the resources that it uses. docs/reference.md lists every key.
grace: 20s                     # for running handlers, in a stop or a pause

brokers:
  main:
    rocketmq: "${NAMESRV:-127.0.0.1:9876}"   # several: "a:9876;b:9876"
    access_key: ${MQ_ACCESS_KEY:-}           # empty leaves it out
    secret_key: ${MQ_SECRET_KEY:-}

# Without `needs`, resources start from top to bottom and stop from bottom to top.
resources:
  db:
    command: [cloud-sql-proxy, shop]         # a child process, restarted if it dies
    ready: {tcp: "127.0.0.1:3306"}           # also probed while running
  cache:
    start: ./cache-up.sh                     # or a pair of commands
    stop: {command: ./cache-down.sh}

consumers:
  stock:
    topic: orders
    group: inventory
    tags: paid || refunded
    concurrency: 16
    timeout: 1m                              # for one attempt
    retry: {max: 5, backoff: [10s, 1m, 10m]} # then it is dead-lettered
    breaker: {failures: 20, cooldown: 30s}   # so that an outage does not spend the backlog's retries
    handler:
      worker: python3 stock.py
