# The service keeps its @RocketMQMessageListener, and knows nothing of mqrun. Build it first: mvn package
# It needs no file: mqrun run --rocketmq 127.0.0.1:9876 -- java -jar target/stock.jar
# This one adds a limit on its rate, and restarts it if it ends.
brokers:
  main: {rocketmq: "${NAMESRV:-127.0.0.1:9876}"}
resources:
  app:
    command: java -jar target/stock.jar
    gateway: main
consumers:
  stock:
    group: ${GROUP:-inventory}
    rate: 500/s
    handler: {listener: app}
