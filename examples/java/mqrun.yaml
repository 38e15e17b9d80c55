# Build it first: mvn -f ../../packages/java install && mvn package
consumers:
  stock:
    topic: orders
    concurrency: 16
    # One JVM handles all 16 at once.
    handler: {worker: [java, -jar, target/stock.jar], processes: 1}
