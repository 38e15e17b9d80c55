brokers:
  main: {rocketmq: "${NAMESRV:-127.0.0.1:9876}"}
consumers:
  stock:
    topic: orders
    group: inventory
    handler: {worker: [python3, stock.py]}
