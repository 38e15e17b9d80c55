# The settings of stock.rs, which supplies the handler and the database pool.
consumers:
  stock:
    topic: orders
    concurrency: 8
