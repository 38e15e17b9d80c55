# The service keeps its @RocketMQMessageListener, and knows nothing of mqrun. Build it first: mvn package
brokers:
  main: {rocketmq: "${NAMESRV:-127.0.0.1:9876}"}
resources:
  app:
    command: java -jar target/stock.jar
    start_timeout: 2m
consumers:
  stock:
    topic: ${TOPIC:-orders}
    group: ${GROUP:-inventory}
    handler: {listener: app}
